// MXFP8: FP8 elements with an E8M0 scale for each 32.
#pragma once

#include "octile/formats/decoder.cuh"

namespace octile::formats {

struct Mxfp8 : Mx {
  static constexpr int kElementBits = 8;

  struct TileDecoder {
    // `strip` is the address of the warp's rows, which are 128 bytes under the 128-byte swizzle.
    // `words` is the address of the scale word of the thread's upper row.
    OCTILE_DEVICE DecodedRows decode(uint32_t strip, uint32_t words, bool) const {
      uint32_t scale_words[2];
      int common[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = scale_words[half] =
            load_shared_word(words + half * 8 * sizeof(uint32_t));
        common[half] =
            max(__vimax3_s32(scale_byte(word, 0), scale_byte(word, 1), scale_byte(word, 2)),
                scale_byte(word, 3));
      }
      // The largest scale usually belongs to large elements. Trying it costs less than searching
      // for the largest element.
      const DecodedRows rows = fold(strip, scale_words, common);
      const bool fits[] = {is_well_scaled(rows, 0, scale_words[0]),
                           is_well_scaled(rows, 1, scale_words[1])};
      if (!OCTILE_UNLIKELY(__any_sync(kAllLanes, !(fits[0] && fits[1])))) return rows;
      const int block = lane_index() % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t first = swizzled(lane_index() / 4 + 8 * half, 2 * block);
        const uint4 elements[] = {load_shared_vector(strip + first),
                                  load_shared_vector(strip + (first ^ 16))};
        const int needed =
            largest_in_quad(needed_exponent(elements, scale_byte(scale_words[half], block)));
        if (!fits[half]) common[half] = needed;  // a row's bits must not depend on its neighbours
      }
      return fold(strip, scale_words, common);
    }
  };

  static OCTILE_DEVICE void load_run(const char* row, int k, bool, uint32_t (&words)[4]) {
    load_words<4>(row + k, words);
  }

  static OCTILE_DEVICE void run_to_fp8(bool, uint32_t (&)[4]) {}

 private:
  static OCTILE_DEVICE uint32_t swizzled(int row, int vector) {
    return 128 * row + 16 * (vector ^ row % 8);
  }

  // Loads the warp's rows, and gives each of a thread's two rows its `common` E8M0 scale.
  static OCTILE_DEVICE DecodedRows fold(uint32_t strip, const uint32_t (&scale_words)[2],
                                        const int (&common)[2]) {
    const int lane = lane_index();
    DecodedRows rows;
    __half2 factors[2];  // each lane of a quad works out the factor of one block
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int shift = scale_byte(scale_words[half], lane % 4) - common[half];
      factors[half] = __float2half2_rn(power_of_two(clamp(shift, -30, 15)));
      rows.scales[half] = decode_e8m0(common[half]);
    }
#pragma unroll
    for (int step = 0; step < kMxBlocks; ++step) {
      uint32_t (&to)[4] = rows.fragments[step];
      load_matrices(strip + swizzled(lane % 16, 2 * step + lane / 16), to);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const __half2 factor = __shfl_sync(kAllLanes, factors[half], step, 4);
        to[half] = scale_e4m3(to[half], factor);
        to[half + 2] = scale_e4m3(to[half + 2], factor);
      }
    }
    return rows;
  }

  // Whether folding kept a row's precision. It did if the row still has an element of 32 or more,
  // whose top two exponent bits are set; looking at half of them is enough, since a miss only costs
  // time. It also did if the four scales are equal, as in a row of zeros, unless they are so large
  // that their product with a's scale could saturate.
  static OCTILE_DEVICE bool is_well_scaled(const DecodedRows& rows, int half, uint32_t word) {
    uint32_t large = 0;
#pragma unroll
    for (const auto& step : rows.fragments) large |= step[half] & step[half] * 2;
    const uint32_t lanes = __ballot_sync(
        kAllLanes, (large & 0x40404040) || word == (__byte_perm(word, 0, 0) & 0x7f7f7f7f));
    return lanes & 0xfu << lane_index() / 4 * 4;
  }

  // The smallest E8M0 scale under which a block with the scale `byte` still fits e4m3.
  static OCTILE_DEVICE int needed_exponent(const uint4 (&elements)[2], int byte) {
    // Read as float16, the top bytes are ordered as e4m3 is. Those that read as NaN are 384 or
    // more, and have no room to grow either.
    uint32_t words[8];
    memcpy(words, elements, sizeof words);
    __half2 largest = {};
#pragma unroll
    for (const uint32_t word : words) {
      const uint32_t both[] = {word, word << 8};
      __half2 pairs[2];
      memcpy(pairs, both, sizeof pairs);
      largest = __hmax2_nan(largest, __hmax2_nan(__habs2(pairs[0]), __habs2(pairs[1])));
    }
    constexpr int kLargestCode = 0x7e;
    const int code = __half_as_ushort(__hmax_nan(largest.x, largest.y)) >> 8;
    const int doublings = larger(kLargestCode - code, 0) >> 3;
    return byte == kE8m0Nan ? byte : code == 0 ? 0 : larger(byte - doublings, 0);
  }

  // Multiplies four e4m3 values by a factor, through float16.
  static OCTILE_DEVICE uint32_t scale_e4m3(uint32_t values, __half2 factor) {
    asm("{ .reg .b16 low, high; .reg .b32 first, second;"
        "mov.b32 {low, high}, %0;"
        "cvt.rn.f16x2.e4m3x2 first, low;"
        "cvt.rn.f16x2.e4m3x2 second, high;"
        "mul.rn.f16x2 first, first, %1;"
        "mul.rn.f16x2 second, second, %1;"
        "cvt.rn.satfinite.e4m3x2.f16x2 low, first;"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, second;"
        "mov.b32 %0, {low, high}; }"
        : "+r"(values)
        : "r"(reinterpret_cast<const uint32_t&>(factor)));
    return values;
  }
};

}  // namespace octile::formats
