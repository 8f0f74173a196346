// The format policies for MX weights, which Hopper's WGMMA can't scale. Scaling sums every 32
// columns would take longer than the products. So a warp reads its 16 rows of a stage into
// registers, and moves their scales, which are powers of two, into the elements. What is left is
// e4m3 with one scale for the row's 128 columns: the largest of its four.
#pragma once

#include "octile/formats/mxfp4.cuh"
#include "octile/gemm/tuned/multiply/wgmma.cuh"
#include "octile/gemm/tuned/ptx.cuh"

namespace octile::tuned {

// A thread's part of WGMMA's row operand. Even registers of a step hold its upper row, and odd
// ones the row 8 below.
struct UnpackedRows {
  Fragments fragments;
  float scales[2];
};

// Lane d holds what an element becomes when its scale is 2^-d of the largest.
using packed_mxfp4::kMostDistance;

OCTILE_DEVICE float lane_factor() { return __uint_as_float((127 - lane_index()) << 23); }

struct Mxfp4 {
  static constexpr float kScaleFactor = 1.0f / (1 << kE2m1Headroom);

  uint2 table = e2m1_table(lane_factor() / kScaleFactor);
  // Of the 16 bytes that this lane names to ldmatrix, in a strip's first two steps. Rows are 64
  // bytes, under the 64-byte swizzle.
  uint32_t line = opaque(lane_index() % 16 * 64 + 16 * (lane_index() / 16 ^ lane_index() / 2 % 4));

  OCTILE_DEVICE uint2 table_at(int distance) const {
    return {__shfl_sync(kAllLanes, table.x, distance), __shfl_sync(kAllLanes, table.y, distance)};
  }

  OCTILE_DEVICE void unpack(uint32_t strip, int step, const int (&distances)[2],
                            uint32_t (&to)[4]) const {
    const int row = lane_index() / 4;
    const uint32_t from = strip + 64 * row + 16 * (step ^ row / 2) + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 scaled = table_at(distances[half]);
      to[half] = widen_e2m1(load_shared_half_word(from + half * 8 * 64), scaled);
      to[half + 2] = widen_e2m1(load_shared_half_word(from + half * 8 * 64 + 8), scaled);
    }
  }

  // Packed, a thread's elements are whole words, and their distances are worked out already.
  OCTILE_DEVICE UnpackedRows unpack_packed(uint32_t strip, uint32_t words) const {
    UnpackedRows rows;
    uint32_t scale_words[2], elements[kSteps / 2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_words[half] = load_shared_word(words + half * 8 * sizeof(uint32_t));
      rows.scales[half] = packed_mxfp4::common_scale(scale_words[half]);
    }
#pragma unroll
    for (int pair = 0; pair < kSteps / 2; ++pair)
      load_matrices((strip + line) ^ 32 * pair, elements[pair]);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int step = i / 2, half = i % 2;
      const uint2 widened = packed_mxfp4::widen(
          elements[i / 4][i % 4], table_at(packed_mxfp4::distance_bits(scale_words[half], step)));
      rows.fragments[step][half] = widened.x, rows.fragments[step][half + 2] = widened.y;
    }
    return rows;
  }
};

struct Mxfp8 {
  static constexpr float kScaleFactor = 1;

  __half2 factors = __float2half2_rn(lane_factor());

  OCTILE_DEVICE void unpack(uint32_t strip, int step, const int (&distances)[2],
                            uint32_t (&to)[4]) const {
    const int row = lane_index() % 16;
    load_matrices(strip + 128 * row + 16 * ((2 * step + lane_index() / 16) ^ row % 8), to);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const __half2 factor = __shfl_sync(kAllLanes, factors, distances[half]);
      to[half] = scale_e4m3(to[half], factor);
      to[half + 2] = scale_e4m3(to[half + 2], factor);
    }
  }
};

struct NoUnpacking {};

template <class C>
using Unpacker = std::conditional_t<C::kFormat == kMxfp4, Mxfp4,
                                    std::conditional_t<C::kFormat == kMxfp8, Mxfp8, NoUnpacking>>;

// `strip` is the address of the warp's rows, and `words` that of the thread's upper row's scales.
template <class Format>
OCTILE_DEVICE UnpackedRows unpack_rows(const Format& format, const Scales& scales, uint32_t strip,
                                       uint32_t words) {
  if constexpr (std::is_same_v<Format, Mxfp4>) {
    if (!OCTILE_UNLIKELY(!scales.are_packed())) return format.unpack_packed(strip, words);
  }
  UnpackedRows rows;
  int distances[kSteps][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t word = load_shared_word(words + half * 8 * sizeof(uint32_t));
    int bytes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) bytes[step] = __byte_perm(word, 0, 0x4440 + step);
    const int largest = max(__vimax3_s32(bytes[0], bytes[1], bytes[2]), bytes[3]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      distances[step][half] = min(largest - bytes[step], kMostDistance);
    rows.scales[half] = decode_e8m0(largest) * Format::kScaleFactor;
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    format.unpack(strip, step, distances[step], rows.fragments[step]);
  return rows;
}

}  // namespace octile::tuned
