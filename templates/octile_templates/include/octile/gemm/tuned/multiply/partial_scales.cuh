// Scales one K block's partial into the accumulators.
//
// Every instance computes accumulator = fma(scale_a * scale_b, partial, accumulator) block by
// block, so all of them give the same bits unless K is split.
#pragma once

#include "octile/gemm/tuned/config.cuh"
#include "octile/gemm/tuned/ptx.cuh"

namespace octile::tuned {

// The scales that a thread needs for one partial.
template <class C>
struct PartialScales {
  // Column scales are read while the WGMMAs run, if there are registers to hold them.
  static constexpr bool kReadEarly =
      !C::kScalePerColumn || C::kMathRegisters == 0 ||
      (C::kChunks + 1 + C::kOverlaps) * C::kColumns / 2 + C::kColumns / 4 + 28 + 32 * C::kDecodes <=
          C::kMathRegisters;
  static constexpr int kGroups = C::kColumns / 8;

  float upper, lower;
  float granules[C::kColumns / C::kGranule];  // used if b has block scales
  float2 pairs[kGroups];  // used if each column has a scale: this thread's two in each 8
  const float* columns;

  OCTILE_DEVICE PartialScales(const float* scales, int row_slot, int first_column)
      : upper(scales[row_slot]),
        lower(scales[row_slot + 8]),
        columns(scales + C::kRowScales + first_column / C::kGranule) {
    if constexpr (!C::kScalePerColumn) {
#pragma unroll
      for (int i = 0; i < C::kColumns / C::kGranule; ++i) granules[i] = columns[i];
    } else if constexpr (kReadEarly) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) pairs[group] = read_pair(group);
    }
  }

  OCTILE_DEVICE float2 read_pair(int group) const {
    return *reinterpret_cast<const float2*>(columns + 8 * group + lane_index() % 4 * 2);
  }

  // Returns a value that depends on all reads of the stage so far, so that a release can wait for
  // them.
  OCTILE_DEVICE uint32_t dependency() const {
    if constexpr (!kReadEarly) {
      // There is no register to gather them in, but a warp's reads end in order.
      __syncwarp();
      return *reinterpret_cast<const volatile uint32_t*>(columns);
    }
    uint32_t bits = __float_as_uint(upper) | __float_as_uint(lower);
#pragma unroll
    for (int i = 0; i < (C::kScalePerColumn ? kGroups : C::kColumns / C::kGranule); ++i) {
      bits |= __float_as_uint(C::kScalePerColumn ? pairs[i].x : granules[i]);
    }
    return bits;
  }

  template <bool kFirst>
  OCTILE_DEVICE void add(float* accumulators, const float* partial) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float2 pair;
      if constexpr (C::kScalePerColumn) {
        pair = kReadEarly ? pairs[group] : read_pair(group);
      } else {
        pair.x = pair.y = granules[8 * group / C::kGranule];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = multiply_scales(i < 2 ? upper : lower, i % 2 ? pair.y : pair.x);
        accumulators[4 * group + i] =
            fmaf(scale, partial[4 * group + i], kFirst ? 0 : accumulators[4 * group + i]);
      }
    }
  }
};

}  // namespace octile::tuned
