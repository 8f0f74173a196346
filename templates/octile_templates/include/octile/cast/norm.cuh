// The kernel that adds a residual, takes each row's RMS norm and casts it to e4m3 by 1x128.
//
// Squares are summed as a tree of neighbouring pairs: within a run, then a segment, then a chunk.
// The runs of later chunks are added in turn to those of the first. That order follows from the
// length alone, so every instance gives the bits of the reference, whatever the other rows.
#pragma once

#include "octile/cast/norm_params.hpp"
#include "octile/cast/writer.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/floats.hpp"
#include "octile/common/warp.cuh"

namespace octile::cast::norm {

using Values = float[kRun];

// The intrinsics keep the compiler from fusing a product with a sum, which the reference cannot do.
template <int kFirst = 0, int kCount = kRun>
OCTILE_DEVICE float sum_of_squares(const Values& values) {
  if constexpr (kCount == 1) {
    return __fmul_rn(values[kFirst], values[kFirst]);
  } else {
    return __fadd_rn(sum_of_squares<kFirst, kCount / 2>(values),
                     sum_of_squares<kFirst + kCount / 2, kCount / 2>(values));
  }
}

// Returns the sum over each aligned group of `lanes` lanes: 8, 16, or the whole warp for any more.
OCTILE_DEVICE float sum_among(float sum, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, sum, distance);
    if (distance < 8 || distance < lanes) sum = __fadd_rn(sum, other);
  }
  return sum;
}

// A thread's share of its row: a run in each of its warp's kSteps neighbouring segments.
// `offset` counts elements from the first of those runs.
template <int kSteps>
struct Share {
  const Params& p;
  Place place;
  uint32_t thread;  // the thread's index among those of its row
  uint32_t length;  // 0 past the last row, whose threads still join the shuffles and the barrier

  explicit OCTILE_DEVICE Share(const Params& p) : p(p) {
    uint32_t row = threadIdx.x;
    thread = p.row_threads.take(row);
    row += blockIdx.x * p.cta_rows;
    length = row < p.all_rows ? p.length : 0;
    const uint32_t line = p.rows.take(row), matrix = p.batch.take(row);
    place = {row, matrix, line, thread / 32 * kSteps * kSegment + thread % 32 * kRun};
  }

  OCTILE_DEVICE Inside<kRun> inside(uint32_t offset) const {
    const int left = length - (static_cast<uint32_t>(place.position) + offset);
    return {Place{}, 1, clamp(left, 0, kRun)};
  }

  // Whole and shifted runs are contiguous, so the step of their elements is a constant.
  template <class T, class Access>
  OCTILE_DEVICE Cursor cursor(View view, uint32_t offset) const {
    if (!std::is_same_v<Access, Strided>) view.step = sizeof(T);
    Cursor result(view, place);
    result.first += offset * view.step;
    return result;
  }

  OCTILE_DEVICE View weight() const {
    return {p.weight.data, 0, p.weight.step, 0, 0, p.weight.end};
  }

  template <class T, class Access>
  OCTILE_DEVICE Run<T, kRun> load(const Access& access, const View& view, uint32_t offset) const {
    return access.template load<T>(cursor<T, Access>(view, offset), inside(offset), 0);
  }

  template <class T, class Access>
  OCTILE_DEVICE Run<T, kRun> arrived(const Access& access, const Run<T, kRun>& run,
                                     const View& view, uint32_t offset) const {
    return access.arrived(run, cursor<T, Access>(view, offset), 0);
  }

  // Stores `residual + x`, and returns it as it was rounded.
  template <class Access, class R, class T>
  OCTILE_DEVICE Run<R, kRun> add(const Access& access, uint32_t offset,
                                 const Run<R, kRun>& residual, const Run<T, kRun>& x) const {
    Values sums, terms;
    unpack(residual, sums);
    unpack(x, terms);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = __fadd_rn(sums[i], terms[i]);
    const Run<R, kRun> rounded = pack<R>(sums);
    access.store(cursor<R, Access>(p.residual, offset), inside(offset), 0, rounded);
    return rounded;
  }

  // Returns 1 / rms of the row, from each thread's sums of squares. The whole CTA calls it, once.
  OCTILE_DEVICE float inverse_rms(const float (&squares)[kSteps]) const {
    __shared__ float segment_sums[kChunk / kSegment];
    const uint32_t threads = p.row_threads.value;
    float sum;
    if (kSteps == 1 && threads <= 32) {
      sum = sum_among(squares[0], threads);
    } else {
      const uint32_t warp = threadIdx.x / 32, lane = lane_index();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        sum = sum_among(squares[i], 32);
        if (lane == 0) segment_sums[warp * kSteps + i] = sum;
      }
      __syncthreads();
      const uint32_t first = (warp - thread / 32) * kSteps;
      sum = sum_among(lane < threads / 32 * kSteps ? segment_sums[first + lane] : 0, 32);
    }
    return __frcp_rn(__fsqrt_rn(__fadd_rn(__fmul_rn(sum, p.inverse_length), p.eps)));
  }

  // Normalizes a run, casts it and stores it. Whole warps call this.
  template <class Access>
  OCTILE_DEVICE void cast(const Access& access, uint32_t offset, Values& values, float factor,
                          const Values& weights) const {
    constexpr int kBlockShift = 7, kLanes = kLargestBlock / kRun;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = __fmul_rn(__fmul_rn(values[i], factor), weights[i]);
    Scaling scaling = {};
    scaling.largest = 448;
    scaling.ratio_mask = p.ratio_mask;
    const float amax = largest_among<kLanes>(largest_magnitude(values), kLanes);
    const Cursor scale(p.scale, place, 0, kBlockShift);
    const float ratio =
        scale_block(scaling, amax, scale.first + (offset >> kBlockShift) * scale.step,
                    thread % kLanes == 0 && inside(offset).has(0));
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, ratio);
    access.store(cursor<uint8_t, Access>(p.data, offset), inside(offset), 0, encode(values, false));
  }
};

// Keeps the row in registers. It takes up to a chunk of contiguous runs, which are whole unless
// kShifts, and a residual of x's type.
template <class T, int kSteps, bool kShifts>
struct ReadOnce : Share<kSteps> {
  using Share<kSteps>::Share;

  // The access to a step's run of x and of the result, or to that of the residual.
  OCTILE_DEVICE auto access(int step, bool of_residual = false) const {
    if constexpr (kShifts) {
      const uint32_t position = this->place.position + step * kSegment;
      const uint32_t lanes = kSteps > 1 ? 32 : Shifted::lanes_of(this->p.row_threads.value);
      return Shifted{
          lanes,
          Shifted::slots_of(lanes, of_residual * kSteps + step, slot_bytes(kRun * sizeof(T))),
          Shifted::elements_of<kRun>(lanes, position, this->length)};
    } else {
      return Direct<true>{};
    }
  }

  // One branch on the weight's type keeps each path straight, for a cold instruction cache.
  OCTILE_DEVICE void run() const {
    with_type(this->p.weight_dtype, [&](auto type) { run_with<decltype(type)>(); });
  }

  template <class W>
  OCTILE_DEVICE void run_with() const {
    const Params& p = this->p;
    // With few rows, the weight is likely to be cold and every wait for memory shows.
    // Beside shifted runs of float32, an early weight would spill registers.
    constexpr bool kWeightFirst = kSteps == 1 && !(kShifts && sizeof(T) == 4);
    const Direct<!kShifts> direct;
    View gains = this->weight();
    gains.step = sizeof(W);
    if (kWeightFirst && this->inside(0).has(0)) {
      prefetch_line(this->template cursor<W, Direct<!kShifts>>(gains, 0).first);
    }
    wait_for_previous_kernel();
    release_next_kernel();
    Run<T, kRun> held[kSteps];
    Run<W, kRun> weight;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) held[i] = this->template load<T>(access(i), p.x, i * kSegment);
    if (kWeightFirst) weight = this->template load<W>(direct, gains, 0);
    if (p.residual.data) {
      Run<T, kRun> old[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        old[i] = this->template load<T>(access(i, true), p.residual, i * kSegment);
      }
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint32_t offset = i * kSegment;
        held[i] = this->add(access(i, true), offset,
                            this->arrived(access(i, true), old[i], p.residual, offset),
                            this->arrived(access(i), held[i], p.x, offset));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        held[i] = this->arrived(access(i), held[i], p.x, i * kSegment);
    }
    Values values, weights;
    float squares[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      unpack(held[i], values);
      squares[i] = sum_of_squares(values);
    }
    const float factor = this->inverse_rms(squares);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if constexpr (kShifts) {  // the compiler would keep the unpacked values, and spill them
#pragma unroll
        for (uint32_t& word : held[i].words) asm volatile("" : "+r"(word));
      }
      if (!kWeightFirst) weight = this->template load<W>(direct, gains, i * kSegment);
      unpack(held[i], values);
      unpack(weight, weights);
      this->cast(access(i), i * kSegment, values, factor, weights);
    }
  }
};

// Reads the row twice, and takes any length, strides and types. A thread reads again only what it
// read or wrote itself.
template <class T, int kSteps>
struct ReadTwice : Share<kSteps> {
  static_assert(kSteps == 1);
  using Share<kSteps>::Share;

  OCTILE_DEVICE void read(const View& view, int dtype, uint32_t offset, Values& values) const {
    with_type(dtype, [&](auto type) {
      unpack(this->template load<decltype(type)>(Strided{}, view, offset), values);
    });
  }

  OCTILE_DEVICE void run() const {
    const Params& p = this->p;
    wait_for_previous_kernel();
    release_next_kernel();
    Values values, weights;
    float squares[1] = {0};
#pragma unroll 1
    for (uint32_t offset = 0; offset < p.length; offset += kChunk) {
      const Run<T, kRun> x = this->template load<T>(Strided{}, p.x, offset);
      if (p.residual.data) {
        with_type(p.residual_dtype, [&](auto type) {
          const auto old = this->template load<decltype(type)>(Strided{}, p.residual, offset);
          unpack(this->add(Strided{}, offset, old, x), values);
        });
      } else {
        unpack(x, values);
      }
      squares[0] = __fadd_rn(squares[0], sum_of_squares(values));
    }
    const float factor = this->inverse_rms(squares);
#pragma unroll 1
    for (uint32_t offset = 0; offset < p.length; offset += kChunk) {
      if (p.residual.data) {
        read(p.residual, p.residual_dtype, offset, values);
      } else {
        unpack(this->template load<T>(Strided{}, p.x, offset), values);
      }
      read(this->weight(), p.weight_dtype, offset, weights);
      this->cast(Strided{}, offset, values, factor, weights);
    }
  }
};

template <class Op, int kThreads, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  if (p.releases_early) release_next_kernel();
  Op(p).run();
}

}  // namespace octile::cast::norm
