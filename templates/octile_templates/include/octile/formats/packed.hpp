// A 4-bit weight as octile_pack lays it out. MXFP4, INT4 and NVFP4 share the layout, and the Python
// classes write and read it too.
//
// Elements stay in their rows, padded to whole blocks of 32, and keep their codes. A block is four
// words. In word j, nibble r holds element 8r + 2j and nibble 4 + r holds the one after it, for r
// from 0 to 3. So each word is what one lane of a quad gives to two 16-bit MMAs.
//
// Scales and zero points lie by chunks of 128 columns: [chunks, rows rounded up to 16, entries].
// An entry serves one block of 32 or several, and is 2 or 4 bytes; a zero point is one byte.
//
// Each row also has the exponent field of its largest magnitude, or 255 if that isn't finite. The
// kernels divide it out of the scales, so that any row fits a narrow type, and multiply it back in.
#pragma once

#include <cstdint>

#include "octile/common/floats.hpp"

namespace octile::formats {

constexpr int kChunk = 128, kPackedBlock = 32;  // columns
constexpr int kChunkBytes = kChunk / 2, kPackedBlockBytes = kPackedBlock / 2;
constexpr int kPackedRowMultiple = 16;

// One of a weight's tensors, with the bytes between its matrices.
struct PackedTensor {
  const char* data;
  int64_t batch_stride;

  OCTILE_HOST_DEVICE const char* of(int matrix) const { return data + matrix * batch_stride; }
};

struct PackedWeight {
  PackedTensor elements, scales, row_exponents;
  PackedTensor zero_points, global_scales;       // their data may be null
  uint32_t row_stride, global_scale_row_stride;  // in bytes
  int rows, k;
  uint32_t chunk_entries;  // between chunks; 0 if a row has one scale
  int entry_bytes;         // of a scale entry
  int entry_shift;         // log2 of the blocks that share an entry: 0, 1 or 2
  int scale_type;          // an octile_scale_type

  OCTILE_HOST_DEVICE int chunks() const { return ceil_div(unsigned(k), kChunk); }
  OCTILE_HOST_DEVICE int row_entries() const { return 4 >> entry_shift; }  // in a chunk
  // The index within a chunk of the entry for one of a row's four blocks.
  OCTILE_HOST_DEVICE uint32_t entry(uint32_t row, int block) const {
    return (4 * row + block) >> entry_shift;
  }
};

}  // namespace octile::formats
