// Warp-level products of 16-bit values, for the kernels that load weights straight into registers.
// Hopper has no such instruction for FP8, but every FP8 value is exact in float16.
#pragma once

#include <type_traits>

#include "octile/common/floats.hpp"
#include "octile/common/ptx.cuh"

namespace octile {

template <bool kE5m2>
OCTILE_DEVICE uint2 to_halves(uint32_t quad) {
  if constexpr (kE5m2) return {__byte_perm(quad, 0, 0x1404), __byte_perm(quad, 0, 0x3424)};
  uint16_t low, high;  // split in PTX, the upper pair needs no shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(quad));
  return {decode_pair(low, false), decode_pair(high, false)};
}

// Computes sums += a * b, for 16 x 16 and 16 x 8 values of bfloat16 or float16.
template <class Half>
OCTILE_DEVICE void multiply_halves(float* sums, uint4 a, uint2 b) {
#define OCTILE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<Half, __half>) {
    OCTILE_MMA("f16");
  } else {
    OCTILE_MMA("bf16");
  }
#undef OCTILE_MMA
}

// The same for FP8. A lane gives four elements of its two rows, and the same four of its column.
// Any four will do, since the order of K doesn't matter.
template <bool kE5m2>
OCTILE_DEVICE void multiply_quads(float (&sums)[4], uint32_t upper, uint32_t lower, uint2 column) {
  const uint2 first = to_halves<kE5m2>(upper), second = to_halves<kE5m2>(lower);
  multiply_halves<__half>(sums, {first.x, second.x, first.y, second.y}, column);
}

}  // namespace octile
