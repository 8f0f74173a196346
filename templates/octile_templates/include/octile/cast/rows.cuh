// The kernel for one scale a row. From a few lanes to a cluster of CTAs share a row, and keep it in
// registers while they agree on its maximum. What does not fit there is read a second time.
#pragma once

#include "octile/cast/writer.cuh"
#include "octile/common/dependent_launch.cuh"

namespace octile::cast::rows {

// A thread's share of its row: runs that lie a power of two apart. Its cursors' lines are the runs.
template <class T, int kCount>
struct Quantize {
  static constexpr int kRun = kCount;
  using Loaded = Run<T, kRun>;
  const Params& p;
  Cursor x, data;
  Inside<kRun> runs;
  int shift;     // log2 of the distance from one run to the next
  int64_t left;  // the elements left in the row, from the first run on

  OCTILE_DEVICE Quantize(const Params& p, const Place& place)
      : p(p),
        x(p.x, place),
        data(p.blocks[0].data, place),
        runs(place, p.lines, p.length),
        left(p.length - place.position) {
    shift = p.raster.position_shift + 31 - __clz(p.raster.tiles_along.value);
    x.line_stride = x.step << shift;
    data.line_stride = data.step << shift;
    if (runs.lines) runs.lines = ((left - 1) >> shift) + 1;
  }

  template <bool kWhole>
  OCTILE_DEVICE Inside<kRun> inside(int run) const {
    Inside<kRun> result = runs;
    if (!kWhole) result.elements = clamp<int64_t>(left - (int64_t{run} << shift), 0, kRun);
    return result;
  }

  template <bool kWhole, int kSteps>
  OCTILE_DEVICE void load(int first, Loaded (&held)[kSteps]) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      held[i] = load_run<T, kWhole>(x, inside<kWhole>(first + i), first + i);
    }
  }

  template <bool kWhole>
  OCTILE_DEVICE void finish(int run, const Loaded& loaded, float ratio) const {
    if (!runs.has(run)) return;
    float values[kRun];
    unpack(loaded, values);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, ratio);
    store_run<kWhole>(data, inside<kWhole>(run), run, encode(values, p.scaling.e5m2));
  }
};

// Returns the maximum over the threads that share a row. In a cluster it leaves a barrier pending,
// which the caller must wait on.
template <int kThreads>
OCTILE_DEVICE float largest_in_row(const Params& p, float amax) {
  constexpr int kWarps = kThreads / 32, kMostCtas = 8;
  __shared__ float warp_maxima[kWarps], cta_maximum;
  const int lanes = 1 << p.lane_shift, ctas = p.raster.tiles_along.value;
  amax = largest_among<32>(amax, lanes);
  if (lanes <= 32) return amax;
  const int warp = threadIdx.x / 32, warps = lanes / 32;
  if (threadIdx.x % 32 == 0) warp_maxima[warp] = amax;
  __syncthreads();
  amax = largest_among<kWarps>(warp_maxima[warp ^ (threadIdx.x & (warps - 1))], warps);
  if (ctas == 1) return amax;
  if (threadIdx.x == 0) cta_maximum = amax;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  amax = *static_cast<float*>(__cluster_map_shared_rank(&cta_maximum, threadIdx.x & (ctas - 1)));
  amax = largest_among<kMostCtas>(amax, ctas);
  __cluster_barrier_arrive_relaxed();
  return amax;
}

// The first pass goes backwards, so the second starts with the runs that are still in registers.
template <int kThreads, int kSteps, bool kWhole, class Op>
OCTILE_DEVICE void cast_row(const Params& p, const Place& place, const Op& op) {
  typename Op::Loaded held[kSteps];
  float amax = 0;
  int first = larger(op.runs.lines - 1, 0) / kSteps * kSteps;
#pragma unroll 1
  do {
    op.template load<kWhole>(first, held);
#pragma unroll
    for (const auto& run : held) amax = max_or_nan(amax, largest_packed(run));
  } while ((first -= kSteps) >= 0);
  amax = largest_in_row<kThreads>(p, amax);
  const float ratio = scale_block(p.scaling, amax, Cursor(p.blocks[0].scale, place).first,
                                  place.position == 0 && op.runs.has(0));
#pragma unroll 1
  for (first = 0;;) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) op.template finish<kWhole>(first + i, held[i], ratio);
    if (!op.runs.has(first += kSteps)) return;
    op.template load<kWhole>(first, held);
  }
}

template <class Op, int kThreads, int kSteps, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  const uint32_t lane = threadIdx.x & ((1 << p.lane_shift) - 1);
  const Place place =
      p.raster.place_of(blockIdx.x).moved(threadIdx.x >> p.lane_shift, lane * Op::kRun);
  const Op op(p, place);
  if (blockIdx.x < p.first_wave) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (op.runs.has(i)) prefetch_line(op.x.at(i));
    }
  }
  wait_for_previous_kernel();
  release_next_kernel();
  if (p.whole_runs) {
    cast_row<kThreads, kSteps, true>(p, place, op);
  } else {
    cast_row<kThreads, 1, false>(p, place, op);
  }
  // A CTA's shared memory must outlive the others' reads of it.
  if (p.raster.tiles_along.value > 1) __cluster_barrier_wait();
}

}  // namespace octile::cast::rows
