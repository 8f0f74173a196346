// Widens E2M1 to e4m3 by table. Its eight magnitudes times a power of two are exact in e4m3 over
// 15 exponents, so a table for each exponent also applies an MX scale.
#pragma once

#include "octile/common/ptx.cuh"

namespace octile {

constexpr int kE2m1Headroom = 6;  // 6 * 2^6 is the largest such product that e4m3 holds

// The magnitudes times `factor`, as FP8.
template <bool kE5m2 = false>
OCTILE_DEVICE uint2 e2m1_table(float factor) {
  return {cast::encode_quad<kE5m2>(0, 0.5f * factor, factor, 1.5f * factor),
          cast::encode_quad<kE5m2>(2 * factor, 3 * factor, 4 * factor, 6 * factor)};
}

// Unlike __byte_perm, it doesn't clear the top bits of the selector's nibbles, so they must be 0.
OCTILE_DEVICE uint32_t permute_bytes(const uint2& table, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table.x), "r"(table.y), "r"(selector));
  return bytes;
}

// The four values in the low 16 bits. __byte_perm ignores a nibble's top bit, which is its sign.
OCTILE_DEVICE uint32_t widen_e2m1(uint32_t nibbles, const uint2& table) {
  const uint32_t signs = __byte_perm(nibbles * 16, nibbles, 0x5140) & 0x80808080;
  return __byte_perm(table.x, table.y, nibbles) | signs;
}

}  // namespace octile
