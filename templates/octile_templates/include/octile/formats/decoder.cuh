// What a format's decoder offers to the kernels whose input is cast to FP8 already. For uncast
// input, fragments.cuh lists the members. A format is one struct, with either set or both.
//
// Hopper's tensor cores take FP8, and kernels apply one scale for each 128 columns of a row. So a
// decoder turns such 128 columns into FP8 elements with one float scale. Its input is the stored
// elements and a 32-bit scale word, whose meaning is the format's own.
//
//   kElementBits             The size of a stored element.
//   kDecodes                 False if WGMMA can read the stored elements as they are.
//   load_scale_bits          Starts to load the scales of 128 columns, whatever their strides.
//   scale_word               Turns those bits into the scale word.
//   WarpDecoder              Decodes elements in registers, for the gemv and direct kernels.
//   TileDecoder              Decodes a warp's 16 rows of a stage, for the tuned kernel.
//   load_run, run_to_fp8,    Read 16 columns and their E8M0 scale, to fold a whole operand into the
//   run_exponent             workspace.
//
// A format needs only the members that its instances use. Whole warps call the two decoders.
#pragma once

#include "octile/common/ptx.cuh"
#include "octile/common/scales.hpp"
#include "octile/common/warp.cuh"

namespace octile::formats {

constexpr int kMxBlocks = 128 / kMxBlock;  // in the columns that one scale word covers

// A thread's part of WGMMA's row operand, for the four steps of a K block. The even registers of a
// step hold the thread's upper row, and the odd ones hold the row 8 below.
struct DecodedRows {
  uint32_t fragments[4][4];
  float scales[2];
};

// The base of the MX formats, whose scale word holds the E8M0 scales of four blocks.
//
// Scaling the accumulators after every 32 columns would take longer than the products. So these
// decoders choose one scale for the four blocks, and multiply the rest into the elements. They
// choose it from the elements too, since a block of zeros may have any scale.
struct Mx {
  static constexpr bool kDecodes = true;

  // `columns` are left in the row. Scales past them are not read, and count as the smallest.
  static OCTILE_DEVICE uint32_t load_scale_bits(const Scales& scales, const char* address,
                                                int columns) {
    if (scales.as_words) return *reinterpret_cast<const uint32_t*>(address);
    uint32_t bytes[kMxBlocks];
#pragma unroll
    for (int i = 0; i < kMxBlocks; ++i) {
      bytes[i] = i * kMxBlock < columns || scales.are_packed()
                     ? *reinterpret_cast<const uint8_t*>(address + i * scales.mx_stride)
                     : 0;
    }
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  }

  static OCTILE_DEVICE uint32_t scale_word(int, uint32_t bits) { return bits; }

  // The E8M0 scale of one block, where `word` is the address of its row's four.
  static OCTILE_DEVICE int run_exponent(const Scales& scales, const char* word, int block) {
    return *reinterpret_cast<const uint8_t*>(word + block * scales.mx_stride);
  }

 protected:
  static OCTILE_DEVICE int scale_byte(uint32_t word, int block) { return word >> 8 * block & 255; }

  // The four lanes of a quad each give the value of one block.
  static OCTILE_DEVICE int largest_in_quad(int value) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, 1));
    return max(value, __shfl_xor_sync(kAllLanes, value, 2));
  }
};

}  // namespace octile::formats
