// E2M1, which Hopper has no instruction for. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and
// bit 3 is the sign.
//
// Before rounding, magnitude a has the code min(2a, a + 2, a / 2 + 4, 7). Adding half of that to a
// base where floats step by a half rounds it once, ties to even, and leaves it in the low bits.
#pragma once

#include "octile/cast/run.cuh"

namespace octile::cast {

// Unlike __byte_perm, a selector of 8 or more spreads its byte's sign.
OCTILE_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(selectors));
  return word;
}

// The bits of `mask` from a, and the others from b.
OCTILE_DEVICE uint32_t blend(uint32_t a, uint32_t b, uint32_t mask) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(word) : "r"(a), "r"(b), "r"(mask));
  return word;
}

// Eight values times `ratio`, a power of two, from `words` on. The first lands in the low nibble.
template <class T>
OCTILE_DEVICE uint32_t encode_e2m1(const uint32_t* words, float ratio) {
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr uint32_t kBaseBits = 0x4a800000;  // 2^22
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float value = unpack<T>(words[i / kPerWord], i % kPerWord);
    const auto line = [&](float slope, float start) {
      return __float_as_uint(__fmaf_rn(fabsf(value), ratio * slope, 0x1p22f + start));
    };
    const uint32_t code =
        __vimin3_u32(line(1, 0), line(0.5f, 1), smaller(line(0.25f, 2), kBaseBits + 7));
    word = __funnelshift_l(__float_as_uint(value), word, 1) * 8 + code;
  }
  return word - kBaseBits * 0x11111111;
}

// Every ratio is a bfloat16, so these go in pairs, at half the instructions.
template <>
OCTILE_DEVICE uint32_t encode_e2m1<bfloat16>(const uint32_t* words, float ratio) {
  constexpr uint32_t kLargestCodes = 0x42874287;  // 64 + 7 / 2
  uint32_t codes[4], bytes[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    __nv_bfloat162 pair;
    memcpy(&pair, words + i, 4);
    const auto line = [&](float slope, float start) {
      const __nv_bfloat162 sum = __hfma2(__habs2(pair), __float2bfloat162_rn(ratio * slope),
                                         __float2bfloat162_rn(64 + start));
      uint32_t bits;
      memcpy(&bits, &sum, 4);
      return bits;
    };
    codes[i] = __vimin3_u16x2(line(1, 0), line(0.5f, 1), __vminu2(line(0.25f, 2), kLargestCodes));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    bytes[i] = blend(permute(codes[2 * i], codes[2 * i + 1], 0x6420),
                     permute(words[2 * i], words[2 * i + 1], 0xfdb9), 0x07070707);
  }
  return blend(permute(bytes[0], bytes[1], 0x6420), permute(bytes[0], bytes[1], 0x7531) << 4,
               0x0f0f0f0f);
}

// The sign and the code become a float32 that is 2^126 times too small.
OCTILE_DEVICE float decode_e2m1(uint32_t word, int index) {
  const auto leading = static_cast<int32_t>(word << (28 - 4 * index));
  return __fmul_rn(__uint_as_float(leading >> 6 & 0x81c00000), 0x1p126f);
}

}  // namespace octile::cast
