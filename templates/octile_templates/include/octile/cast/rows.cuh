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
  static constexpr int kSlotBytes = slot_bytes(kRun * sizeof(T));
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

  // access_of(first, i) gives the access for the run `first + i`. Runs from `count` on are zeros.
  template <int kSteps, class AccessOf>
  OCTILE_DEVICE void load(AccessOf access_of, int first, int count, Loaded (&held)[kSteps]) const {
    constexpr bool kWhole = decltype(access_of(0, 0))::kWhole;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      held[i] = {};
      if (first + i >= count) continue;
      held[i] = access_of(first, i).template load<T>(x, inside<kWhole>(first + i), first + i);
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (first + i < count) held[i] = access_of(first, i).arrived(held[i], x, first + i);
    }
  }

  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int run, const Loaded& loaded,
                            float ratio) const {
    float values[kRun];
    unpack(loaded, values);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, ratio);
    access.store(data, inside<Access::kWhole>(run), run, encode(values, p.scaling.e5m2));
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
// The thread takes part in `runs` runs.
template <int kThreads, int kSteps, class Op, class AccessOf>
OCTILE_DEVICE void cast_row(const Params& p, const Place& place, const Op& op, int runs,
                            AccessOf access_of) {
  typename Op::Loaded held[kSteps];
  float amax = 0;
  int first = larger(runs - 1, 0) / kSteps * kSteps;
#pragma unroll 1
  do {
    op.load(access_of, first, runs, held);
#pragma unroll
    for (const auto& run : held) amax = max_or_nan(amax, largest_packed(run));
  } while ((first -= kSteps) >= 0);
  amax = largest_in_row<kThreads>(p, amax);
  const float ratio = scale_block(p.scaling, amax, Cursor(p.blocks[0].scale, place).first,
                                  place.position == 0 && op.runs.has(0));
#pragma unroll 1
  for (first = 0;;) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (first + i < runs) op.finish(access_of(first, i), first + i, held[i], ratio);
    }
    if ((first += kSteps) >= runs) return;
    op.load(access_of, first, runs, held);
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
    cast_row<kThreads, kSteps>(p, place, op, op.runs.lines,
                               [](int, int) { return Direct<true>{}; });
  } else if (p.shifts) {
    // Whole warps shift, so all threads take as many runs as the row's first one.
    const uint32_t lanes = Shifted::lanes_of(1 << p.lane_shift);
    const int64_t length = place.line < p.lines ? p.length : 0;
    const auto access_of = [&](int first, int i) {
      const int64_t left = length - (int64_t{first + i} << op.shift);
      return Shifted{lanes, Shifted::slots_of(lanes, i, Op::kSlotBytes),
                     Shifted::elements_of<Op::kRun>(lanes, place.position, left)};
    };
    cast_row<kThreads, kSteps>(p, place, op, ((p.length - 1) >> op.shift) + 1, access_of);
  } else {
    cast_row<kThreads, 1>(p, place, op, op.runs.lines, [](int, int) { return Strided{}; });
  }
  // A CTA's shared memory must outlive the others' reads of it.
  if (p.raster.tiles_along.value > 1) __cluster_barrier_wait();
}

}  // namespace octile::cast::rows
