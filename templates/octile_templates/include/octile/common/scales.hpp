// An operand's scales as kernels read them, whatever their type and strides.
#pragma once

#include "octile/common/floats.hpp"

namespace octile {

constexpr int kMxBlock = 32;  // elements that share an MX scale

// Of b's elements and the interval of its scales along K.
enum Format : int32_t { kFp8, kMxfp8, kMxfp4 };

constexpr uint8_t kPackedScales = 255;  // the type of packed MXFP4's, which are words of their own

// Each 128 columns of a row have one word: a float, or in MX their four scale bytes.
struct Scales {
  const char* data;
  int64_t row_stride, k_stride, batch_stride;  // in bytes
  int32_t mx_stride;                           // from one byte of a word to the next
  uint8_t type;                                // an octile_scale_type, or kPackedScales
  uint8_t shift;                               // log2 of the rows that share a scale
  bool as_words;  // words lie in memory as they are used, whole and aligned
  bool bulk;      // and one K block's are contiguous and 16-byte aligned

  OCTILE_HOST_DEVICE bool are_packed() const { return type == kPackedScales; }

  OCTILE_HOST_DEVICE const char* of_row(int64_t batch, int row) const {
    return data + batch * batch_stride + (row >> shift) * row_stride;
  }
};

#ifdef __CUDACC__
OCTILE_DEVICE float decode_e8m0(uint32_t byte) {
  constexpr uint32_t kSmallest = 0x00400000, kNan = 0x7fc00000;
  return __uint_as_float(byte == 255 ? kNan : larger(byte << 23, kSmallest));
}

// Loading is apart from decoding, so that a load can stay in flight.
OCTILE_DEVICE uint32_t load_scale_bits(int type, const char* address) {
  if (type == OCTILE_SCALES_FLOAT32) return *reinterpret_cast<const uint32_t*>(address);
  if (type == OCTILE_SCALES_E8M0) return *reinterpret_cast<const uint8_t*>(address);
  return *reinterpret_cast<const uint16_t*>(address);
}

OCTILE_DEVICE float decode_scale(int type, uint32_t bits) {
  if (type == OCTILE_SCALES_E8M0) return decode_e8m0(bits);
  if (type == OCTILE_SCALES_FLOAT16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(type == OCTILE_SCALES_BFLOAT16 ? bits << 16 : bits);
}

OCTILE_DEVICE float load_scale(const Scales& scales, const char* address) {
  return decode_scale(scales.type, load_scale_bits(scales.type, address));
}

// `columns` are left in the row. Scales past them are not read, and count as the smallest.
OCTILE_DEVICE uint32_t load_mx_word(const Scales& scales, const char* address, int columns) {
  uint32_t bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bytes[i] = i * kMxBlock < columns || scales.are_packed()
                   ? *reinterpret_cast<const uint8_t*>(address + i * scales.mx_stride)
                   : 0;
  }
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
}
#endif

}  // namespace octile
