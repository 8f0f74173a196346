// An operand's scales as kernels read them, whatever their type and strides.
#pragma once

#include "octile/common/floats.hpp"

namespace octile {

constexpr int kMxBlock = 32;  // elements that share an MX scale
constexpr int kE8m0Nan = 255;

// The type of scale words that octile_pack wrote in a decoder's own layout.
constexpr uint8_t kPackedScales = 255;

// Each 128 columns of a row have one 32-bit scale word, such as a float or four MX scale bytes.
struct Scales {
  const char* data;
  int64_t row_stride, k_stride, batch_stride;  // in bytes
  int32_t mx_stride;                           // the stride between the bytes of a word
  uint8_t type;                                // an octile_scale_type, or kPackedScales
  uint8_t shift;                               // log2 of the rows that share a scale
  bool as_words;  // the scale words can be copied as they are: whole and aligned
  bool bulk;      // in addition, one K block's words are contiguous and 16-byte aligned

  OCTILE_HOST_DEVICE bool are_packed() const { return type == kPackedScales; }

  OCTILE_HOST_DEVICE const char* of_row(int64_t batch, int row) const {
    return data + batch * batch_stride + (row >> shift) * row_stride;
  }
};

#ifdef __CUDACC__
OCTILE_DEVICE float decode_e8m0(uint32_t byte) {
  constexpr uint32_t kSmallest = 0x00400000, kNan = 0x7fc00000;
  return __uint_as_float(byte == kE8m0Nan ? kNan : larger(byte << 23, kSmallest));
}

// Loading is separate from decoding, so that the load can stay in flight.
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

// A block of zeros may have any finite scale, and an infinite product would turn its zeros into
// NaN. Rounding toward zero stops at the largest float, and takes no further instruction.
OCTILE_DEVICE float multiply_scales(float a, float b) { return __fmul_rz(a, b); }
#endif

}  // namespace octile
