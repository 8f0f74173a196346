// MXFP4 as octile_pack lays it out, so that a kernel unpacks it in few instructions.
// runtime/octile/_packed_mxfp4.py writes and reads the same layout.
//
// Elements. Word q of a block of 32 holds what WGMMA wants from lane q of a quad: elements 4q to
// 4q + 3 (its low four) and the same of the block's second half (its high four). Their magnitudes
// are the word's nibbles, in that order. Byte i holds the sign of low element i in bit 7, and that
// of high element i in bit 3.
//
// Scales. Each 128 columns of a row have a word. Its top 12 bits are those of a float: the scale of
// the e4m3 elements that the four blocks become. Below them, five bits for each block count the
// powers of two that its scale lies below the largest.
#pragma once

#include "octile/common/e2m1.cuh"
#include "octile/common/scales.hpp"

namespace octile::packed_mxfp4 {

constexpr int kDistanceBits = 5;
constexpr int kMostDistance = (1 << kDistanceBits) - 1;
constexpr uint32_t kMagnitudes = 0x77777777, kSigns = 0x80808080;

// Of a word's low four elements, and of its high four.
OCTILE_DEVICE uint2 widen(uint32_t word, const uint2& table) {
  const uint32_t magnitudes = word & kMagnitudes;
  return {permute_bytes(table, magnitudes) | (word & kSigns),
          permute_bytes(table, magnitudes >> 16) | (word * 16 & kSigns)};
}

// `nibbles` are a word's eight elements, each with its own sign.
OCTILE_DEVICE uint32_t move_signs(uint32_t nibbles) {
  uint32_t word = nibbles & kMagnitudes;
#pragma unroll
  for (int i = 0; i < 8; ++i) word |= (nibbles >> (4 * i + 3) & 1) << (i % 4 * 8 + (i < 4 ? 7 : 3));
  return word;
}

OCTILE_DEVICE float common_scale(uint32_t word) {
  return __uint_as_float(word >> 4 * kDistanceBits << 4 * kDistanceBits);
}

// The distance is in the low five bits, which are all that a shuffle reads of its source lane.
OCTILE_DEVICE uint32_t distance_bits(uint32_t word, int block) {
  return word >> block * kDistanceBits;
}

// A block's E8M0 scale.
OCTILE_DEVICE int scale_byte(uint32_t word, int block) {
  const int exponent = word >> 23;
  if (exponent == 255) return exponent;
  return exponent + kE2m1Headroom - (distance_bits(word, block) & kMostDistance);
}

// `largest` is that of `bytes` among the blocks that aren't all zeros, or 255 if any is.
OCTILE_DEVICE uint32_t scale_word(const int (&bytes)[4], int largest) {
  if (largest == 255) return __float_as_uint(decode_e8m0(largest));
  largest = larger(largest, kE2m1Headroom + 1);  // the float must be normal
  uint32_t word = (largest - kE2m1Headroom) << 23;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    word |= clamp(largest - bytes[i], 0, kMostDistance) << i * kDistanceBits;
  return word;
}

// The same for a word of scales of this `type`, which holds four E8M0 bytes unless it is packed.
OCTILE_DEVICE uint32_t as_packed(int type, uint32_t word) {
  if (type == kPackedScales) return word;
  int bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes[i] = word >> 8 * i & 255;
  return scale_word(bytes, max(__vimax3_s32(bytes[0], bytes[1], bytes[2]), bytes[3]));
}

}  // namespace octile::packed_mxfp4
