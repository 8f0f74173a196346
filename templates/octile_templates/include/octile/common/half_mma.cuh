// Warp-level products in float16, for the kernels that load weights straight into registers.
// Hopper has no such instruction for FP8, but every FP8 value is exact in float16.
#pragma once

#include "octile/common/warp.cuh"
#include "octile/formats/mxfp4.cuh"

namespace octile {

template <bool kE5m2>
OCTILE_DEVICE uint2 to_halves(uint32_t quad) {
  if constexpr (kE5m2) return {__byte_perm(quad, 0, 0x1404), __byte_perm(quad, 0, 0x3424)};
  uint16_t low, high;  // split in PTX, the upper pair needs no shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(quad));
  return {cast::decode_pair(low, false), cast::decode_pair(high, false)};
}

// sums += a * b, for 16 x 16 and 16 x 8 halves. A lane gives four FP8 elements of its two rows, and
// the same four of its column. Any four will do, since the order of K doesn't matter to a sum.
template <bool kE5m2>
OCTILE_DEVICE void multiply_quads(float (&sums)[4], uint32_t upper, uint32_t lower, uint2 column) {
  const uint2 first = to_halves<kE5m2>(upper), second = to_halves<kE5m2>(lower);
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y), "r"(column.x), "r"(column.y));
}

// Widens MXFP4 to e5m2, which is the top half of a float16, and moves each scale into its elements.
// What is left is packed_mxfp4::common_scale. Whole warps call it.
class Mxfp4Widener {
 public:
  static constexpr int kQuads = kMxBlock / 4;

  // Lane d holds what an element becomes when its scale is 2^-d of the largest.
  OCTILE_DEVICE Mxfp4Widener() {
    table_ = e2m1_table<true>(__uint_as_float((127 + kE2m1Headroom - lane_index()) << 23));
  }

  // `elements` are the MX block `block` of the four that the packed `scale_word` covers.
  OCTILE_DEVICE void widen(const uint4& elements, bool packed, uint32_t scale_word, int block,
                           uint32_t (&quads)[kQuads]) const {
    const uint32_t distance = packed_mxfp4::distance_bits(scale_word, block);
    const uint2 table = {__shfl_sync(kAllLanes, table_.x, distance),
                         __shfl_sync(kAllLanes, table_.y, distance)};
    const uint32_t words[] = {elements.x, elements.y, elements.z, elements.w};
    if (packed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 halves = packed_mxfp4::widen(words[i], table);
        quads[i] = halves.x, quads[i + 4] = halves.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads[i] = widen_e2m1(words[i / 2] >> i % 2 * 16, table);
    }
  }

 private:
  uint2 table_;
};

}  // namespace octile
