// MXFP4: E2M1 elements with an E8M0 scale for each 32, as published or as octile_pack lays it out.
// formats/packed.hpp describes that layout. The kernels for an `a` that is cast already want the
// published order, so their decoders undo the packed one.
//
// Packed scales: the top 12 bits of a scale word are those of a float, the scale of the FP8
// elements that the four blocks become. Below them, five bits for each block give its distance:
// the powers of two by which its scale lies below the largest.
#pragma once

#include "octile/formats/decoder.cuh"
#include "octile/formats/e2m1_fragments.cuh"

namespace octile::formats {

class Mxfp4 : public Mx {
  // Lane d holds the FP8 magnitudes of a block at distance d.
  template <bool kE5m2>
  struct Tables {
    uint2 own = e2m1::table<kE5m2>(power_of_two(e2m1::kHeadroom - lane_index()));

    // A shuffle reads only the low five bits of its source lane, so the distance needs no mask.
    OCTILE_DEVICE uint2 of_block(uint32_t word, int block) const {
      const uint32_t distance = word >> block * kDistanceBits;
      return {__shfl_sync(kAllLanes, own.x, distance), __shfl_sync(kAllLanes, own.y, distance)};
    }
  };

 public:
  // For uncast input: the members that formats/fragments.cuh lists.
  static constexpr int kBlockScales = 1, kScaleShift = e2m1::kHeadroom;
  static constexpr bool kHasZeroPoints = false, kHasGlobalScale = false;

  struct Scales {
    // This moves the distance of the lane's block into a float's exponent.
    int shift = opaque(23 - lane_index() % 4 * kDistanceBits);

    OCTILE_DEVICE Scales(const PackedWeight&, uint32_t) {}

    OCTILE_DEVICE float times(uint32_t word, int, float factor) const {
      const float below = __uint_as_float(select_bits<31u << 23>(~(word << shift), 127u << 23));
      return __uint_as_float(word & 0x7f800000) * factor * below;
    }
  };

  template <class Half>
  using Widening = e2m1::Widening<Half>;
  // The largest magnitude is 1 or 1.5 times a power of two, and e4m3 holds 1.5 * 2^8.
  using Narrowing = e2m1::Narrowing<Mxfp4, 8>;

  // For cast input: those of formats/decoder.cuh.
  static constexpr int kElementBits = 4;

  // Each lane of a quad holds one block. It gives e5m2, which is the top half of a float16.
  struct WarpDecoder {
    static constexpr bool kGivesE5m2 = true;
    Tables<true> tables;

    OCTILE_DEVICE float decode(const uint4* elements, uint32_t word, bool packed,
                               uint32_t (&quads)[8]) const {
      if (!packed) word = pack_scales_in_quad(word, *elements);
      const uint2 table = tables.of_block(word, lane_index() % 4);
      const uint32_t words[] = {elements->x, elements->y, elements->z, elements->w};
      if (packed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t nibbles = unpack_quads(words[i % 2 * 2], words[i % 2 * 2 + 1], i / 2);
          quads[i] = e2m1::widen(nibbles, table), quads[i + 4] = e2m1::widen(nibbles >> 16, table);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) quads[i] = e2m1::widen(words[i / 2] >> i % 2 * 16, table);
      }
      return common_scale(word);
    }
  };

  struct TileDecoder {
    Tables<false> tables;
    // The offset of the two packed words that hold this lane's elements, in a strip's first step.
    uint32_t line = opaque(swizzled(lane_index() / 4, 0) + lane_index() % 2 * 8);

    // `strip` is the address of the warp's rows, which are 64 bytes under the 64-byte swizzle.
    // `words` is the address of the scale word of the thread's upper row.
    OCTILE_DEVICE DecodedRows decode(uint32_t strip, uint32_t words, bool packed) const {
      return OCTILE_UNLIKELY(!packed) ? decode_published(strip, words)
                                      : decode_packed(strip, words);
    }

    OCTILE_DEVICE DecodedRows decode_packed(uint32_t strip, uint32_t words) const {
      DecodedRows rows;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = load_shared_word(words + half * 8 * sizeof(uint32_t));
        rows.scales[half] = common_scale(word);
#pragma unroll
        for (int step = 0; step < kMxBlocks; ++step) {
          const uint2 pair = load_shared_two_words(((strip + line) ^ 16 * step) + half * 8 * 64);
          const uint32_t nibbles = unpack_quads(pair.x, pair.y, lane_index() / 2 % 2);
          const uint2 table = tables.of_block(word, step);
          rows.fragments[step][half] = e2m1::widen(nibbles, table);
          rows.fragments[step][half + 2] = e2m1::widen(nibbles >> 16, table);
        }
      }
      return rows;
    }

    OCTILE_DEVICE DecodedRows decode_published(uint32_t strip, uint32_t words) const {
      const int row = lane_index() / 4, in_quad = lane_index() % 4;
      DecodedRows rows;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t first = strip + half * 8 * 64;
        const uint32_t word =
            pack_scales_in_quad(load_shared_word(words + half * 8 * sizeof(uint32_t)),
                                load_shared_vector(first + swizzled(row, in_quad)));
        rows.scales[half] = common_scale(word);
#pragma unroll
        for (int step = 0; step < kMxBlocks; ++step) {
          const uint32_t from = first + swizzled(row, step) + 2 * in_quad;
          const uint2 table = tables.of_block(word, step);
          rows.fragments[step][half] = e2m1::widen(load_shared_half_word(from), table);
          rows.fragments[step][half + 2] = e2m1::widen(load_shared_half_word(from + 8), table);
        }
      }
      return rows;
    }
  };

  // A packed run is half of each of its block's words, so it loads the whole block.
  static OCTILE_DEVICE void load_run(const char* row, int k, bool packed, uint32_t (&words)[4]) {
    if (packed) return load_words<4>(row + k / kMxBlock * 16, words);
    load_words<2>(row + k / 2, words);
  }

  // Neighbouring lanes hold the two runs of a block.
  static OCTILE_DEVICE void run_to_fp8(bool packed, uint32_t (&words)[4]) {
    const uint2 table = e2m1::table(1);
    uint32_t quads[] = {words[0], words[0] >> 16, words[1], words[1] >> 16};
    if (packed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quads[i] =
            unpack_quads(words[i % 2 * 2], words[i % 2 * 2 + 1], i / 2) >> lane_index() % 2 * 16;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = e2m1::widen(quads[i], table);
  }

  static OCTILE_DEVICE int run_exponent(const octile::Scales& scales, const char* address,
                                        int block) {
    if (!scales.are_packed()) return Mx::run_exponent(scales, address, block);
    const uint32_t word = load_scale_bits(scales, address, 128);
    const int exponent = word >> 23, distance = word >> block * kDistanceBits & kMostDistance;
    return exponent == kE8m0Nan ? exponent : exponent + e2m1::kHeadroom - distance;
  }

  // The packed scale word of four blocks, from their elements and their four E8M0 scales.
  static OCTILE_DEVICE uint32_t pack_scales(uint32_t published, const uint4 (&blocks)[kMxBlocks]) {
    int largest = 0;
#pragma unroll
    for (int i = 0; i < kMxBlocks; ++i)
      largest = larger(largest, needed_exponent(blocks[i], scale_byte(published, i)));
    return pack_scales(published, largest);
  }

 private:
  static constexpr int kDistanceBits = 5, kMostDistance = (1 << kDistanceBits) - 1;

  static OCTILE_DEVICE uint32_t swizzled(int row, int vector) {
    return 64 * row + 16 * (vector ^ row / 2 % 4);
  }

  // Gives elements 4q to 4q + 3 of a packed block in the low half, and the four that lie 16 later
  // in the high half. It takes the block's words 2 * (q % 2) and the next, and `upper` is q / 2.
  static OCTILE_DEVICE uint32_t unpack_quads(uint32_t first, uint32_t second, int upper) {
    const uint32_t even = __byte_perm(first, second, 0x5140) >> 4 * upper;
    const uint32_t odd = __byte_perm(first, second, 0x7362) << (4 - 4 * upper);
    return (even & 0x0f0f0f0f) | (odd & 0xf0f0f0f0);
  }

  static OCTILE_DEVICE float common_scale(uint32_t word) {
    return __uint_as_float(word >> kMxBlocks * kDistanceBits << kMxBlocks * kDistanceBits);
  }

  // The scale of a block of zeros doesn't count, unless it is NaN.
  static OCTILE_DEVICE int needed_exponent(const uint4& block, int byte) {
    const bool is_zero = !((block.x | block.y | block.z | block.w) & e2m1::kMagnitudes);
    return is_zero && byte != kE8m0Nan ? 0 : byte;
  }

  // Turns four E8M0 scales into a packed word. `largest` is the blocks' largest needed exponent.
  static OCTILE_DEVICE uint32_t pack_scales(uint32_t published, int largest) {
    if (largest == kE8m0Nan) return __float_as_uint(decode_e8m0(largest));
    largest = larger(largest, e2m1::kHeadroom + 1);  // the common scale must be a normal float
    uint32_t word = (largest - e2m1::kHeadroom) << 23;
#pragma unroll
    for (int i = 0; i < kMxBlocks; ++i)
      word |= clamp(largest - scale_byte(published, i), 0, kMostDistance) << i * kDistanceBits;
    return word;
  }

  // The same, where each lane of a quad holds one of the four blocks.
  static OCTILE_DEVICE uint32_t pack_scales_in_quad(uint32_t published, const uint4& block) {
    const int needed = needed_exponent(block, scale_byte(published, lane_index() % 4));
    return pack_scales(published, largest_in_quad(needed));
  }
};

}  // namespace octile::formats
