// MXFP4: E2M1 elements with an E8M0 scale for each 32, as published or as octile_pack lays it out.
// The packed layout takes fewer instructions to decode. The Python class writes and reads it too.
//
// Packed elements: word q of a block of 32 holds what WGMMA wants from lane q of a quad. Those are
// elements 4q to 4q + 3 (the word's low four), and the same of the block's second half (its high
// four). Their magnitudes are the word's nibbles, in that order. Byte i holds the sign of low
// element i in bit 7, and that of high element i in bit 3.
//
// Packed scales: the top 12 bits of a scale word are those of a float, the scale of the FP8
// elements that the four blocks become. Below them, five bits for each block give its distance:
// the powers of two by which its scale lies below the largest.
#pragma once

#include "octile/formats/decoder.cuh"
#include "octile/formats/e2m1.cuh"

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
  static constexpr int kElementBits = 4;
  static constexpr bool kInterleaves = true;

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
          const uint2 halves = widen_packed(words[i], table);
          quads[i] = halves.x, quads[i + 4] = halves.y;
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
    // The offset of the 16 bytes that this lane names to ldmatrix in a strip's first two steps.
    uint32_t line = opaque(swizzled(lane_index() % 16, lane_index() / 16));

    // `strip` is the address of the warp's rows, which are 64 bytes under the 64-byte swizzle.
    // `words` is the address of the scale word of the thread's upper row.
    OCTILE_DEVICE DecodedRows decode(uint32_t strip, uint32_t words, bool packed) const {
      return OCTILE_UNLIKELY(!packed) ? decode_published(strip, words)
                                      : decode_packed(strip, words);
    }

    OCTILE_DEVICE DecodedRows decode_packed(uint32_t strip, uint32_t words) const {
      DecodedRows rows;
      uint32_t scale_words[2], elements[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scale_words[half] = load_shared_word(words + half * 8 * sizeof(uint32_t));
        rows.scales[half] = common_scale(scale_words[half]);
      }
#pragma unroll
      for (int pair = 0; pair < 2; ++pair)
        load_matrices((strip + line) ^ 32 * pair, elements[pair]);
#pragma unroll
      for (int i = 0; i < 2 * kMxBlocks; ++i) {
        const int step = i / 2, half = i % 2;
        const uint2 widened =
            widen_packed(elements[i / 4][i % 4], tables.of_block(scale_words[half], step));
        rows.fragments[step][half] = widened.x, rows.fragments[step][half + 2] = widened.y;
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
    const uint32_t published[] = {words[0], words[0] >> 16, words[1], words[1] >> 16};
    if (packed) {
#pragma unroll
      for (uint32_t& word : words) {
        const uint2 halves = widen_packed(word, table);
        word = lane_index() % 2 ? halves.y : halves.x;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = e2m1::widen(published[i], table);
    }
  }

  static OCTILE_DEVICE int run_exponent(const Scales& scales, const char* address, int block) {
    if (!scales.are_packed()) return Mx::run_exponent(scales, address, block);
    const uint32_t word = load_scale_bits(scales, address, 128);
    const int exponent = word >> 23, distance = word >> block * kDistanceBits & kMostDistance;
    return exponent == kE8m0Nan ? exponent : exponent + e2m1::kHeadroom - distance;
  }

  // Packs 128 columns of a row, of which `columns` exist. Returns their packed scale word.
  static OCTILE_DEVICE uint32_t pack_columns(const uint4* from, uint4* to, uint32_t word,
                                             int columns) {
    int largest = 0;
#pragma unroll
    for (int i = 0; i < kMxBlocks; ++i) {
      if (i * kMxBlock >= columns) break;
      const uint4 block = from[i];
      to[i] = {move_signs(__byte_perm(block.x, block.z, 0x5410)),
               move_signs(__byte_perm(block.x, block.z, 0x7632)),
               move_signs(__byte_perm(block.y, block.w, 0x5410)),
               move_signs(__byte_perm(block.y, block.w, 0x7632))};
      largest = larger(largest, needed_exponent(block, scale_byte(word, i)));
    }
    return pack_scales(word, largest);
  }

 private:
  static constexpr int kDistanceBits = 5, kMostDistance = (1 << kDistanceBits) - 1;
  static constexpr uint32_t kSigns = 0x80808080;

  static OCTILE_DEVICE uint32_t swizzled(int row, int vector) {
    return 64 * row + 16 * (vector ^ row / 2 % 4);
  }

  // Widens a packed word's low four elements, and its high four.
  static OCTILE_DEVICE uint2 widen_packed(uint32_t word, const uint2& table) {
    const uint32_t magnitudes = word & e2m1::kMagnitudes;
    return {permute_bytes(table.x, table.y, magnitudes) | (word & kSigns),
            permute_bytes(table.x, table.y, magnitudes >> 16) | (word * 16 & kSigns)};
  }

  // Moves the signs of eight elements from their own nibbles to their packed places.
  static OCTILE_DEVICE uint32_t move_signs(uint32_t nibbles) {
    uint32_t word = nibbles & e2m1::kMagnitudes;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      word |= (nibbles >> (4 * i + 3) & 1) << (i % 4 * 8 + (i < 4 ? 7 : 3));
    return word;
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
