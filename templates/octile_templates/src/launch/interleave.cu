// Brings a 4-bit weight into the layout of formats/packed.hpp. A warp takes a row, and each of its
// lanes a chunk of 128 columns at a time. It needs only the types of the elements and the scales.
#include "host/device.hpp"
#include "launch/convert.hpp"
#include "octile/formats/mxfp4.cuh"
#include "octile/formats/packed.hpp"

namespace octile {
namespace {

using formats::kChunk;

constexpr int kWarps = 8, kBlock = formats::kPackedBlock, kWordElements = 8;
constexpr int kUsualZeroPoint = 8;
constexpr uint32_t kInfinity = 0x7f800000;

struct Params {
  octile_operand from, to;
  octile_format format;  // the packed one
  PackedShape shape;
  int rows, k, group, scale_bytes;
  int64_t warps;
};

template <class T>
OCTILE_DEVICE uint8_t* bytes_of(const T* address) {
  return reinterpret_cast<uint8_t*>(const_cast<T*>(address));
}

// Word j takes elements 2j and 2j + 1 of each published word.
OCTILE_DEVICE uint4 interleave(const uint32_t (&published)[4]) {
  uint32_t words[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const uint32_t pair = published[r] >> 8 * j;
      words[j] |= (pair & 15) << 4 * r | (pair >> 4 & 15) << (16 + 4 * r);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// A row of the result. One that only pads the scales has no columns.
class Row {
 public:
  OCTILE_DEVICE Row(const Params& p, int64_t index)
      : p_(p), matrix_(index / p.shape.rows), row_(index % p.shape.rows) {
    k_ = row_ < p.rows ? p.k : 0;
  }

  // Returns the bits of the largest magnitude among the chunk's values.
  OCTILE_DEVICE uint32_t pack_chunk(int chunk) const {
    uint4 blocks[kChunk / kBlock] = {};
    uint32_t largest = 0;
#pragma unroll
    for (int block = 0; block < kChunk / kBlock; ++block) {
      const int first = chunk * kChunk + block * kBlock;
      if (first >= k_) continue;
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i * kWordElements;
        if (column >= k_) continue;
        words[i] = *reinterpret_cast<const uint32_t*>(data_of(p_.from) + column / 2);
        largest = larger(largest, largest_value(words[i], column / p_.group));
      }
      blocks[block] = interleave(words);
      *reinterpret_cast<uint4*>(data_of(p_.to) + first / 2) = blocks[block];
    }
    if (chunk < p_.shape.chunks) pack_scales(chunk, blocks);
    return largest;
  }

  OCTILE_DEVICE void store_exponent(uint32_t largest) const {
    uint8_t* to = bytes_of(p_.to.row_exponent) + matrix_ * p_.to.row_exponent_batch_stride + row_;
    *to = largest >= kInfinity ? 255 : clamp(largest >> 23, 1u, 253u);
    // Among MX scales the exponents start a chunk, whose other bytes are padding.
    for (int i = 1; is_mx() && i < p_.shape.per_chunk; ++i) to[i * p_.shape.rows] = 0;
  }

 private:
  OCTILE_DEVICE bool is_mx() const { return p_.format.scale_type == OCTILE_SCALES_E8M0; }

  OCTILE_DEVICE uint8_t* data_of(const octile_operand& operand) const {
    return bytes_of(operand.data) + matrix_ * operand.batch_stride + row_ * operand.row_stride;
  }

  // The position of a group among the published scales, and among the zero points.
  OCTILE_DEVICE int64_t position(int group) const {
    const octile_operand& from = p_.from;
    return matrix_ * from.scale_batch_stride + row_ / from.block_rows * from.scale_row_stride +
           group * from.scale_k_stride;
  }

  OCTILE_DEVICE const uint8_t* scale_of(int group) const {
    return bytes_of(p_.from.scale) + position(group) * p_.scale_bytes;
  }

  OCTILE_DEVICE float scale_value(int group) const {
    const int type = p_.format.scale_type;
    if (type == OCTILE_SCALES_E4M3)
      return __half2float(__ushort_as_half(decode_pair(*scale_of(group), false)));
    return decode_scale(type,
                        load_scale_bits(type, reinterpret_cast<const char*>(scale_of(group))));
  }

  // The bits of a word's largest magnitude. A scale that isn't finite gives infinity or NaN, whose
  // bits are the highest.
  OCTILE_DEVICE uint32_t largest_value(uint32_t word, int group) const {
    const int zero = p_.from.zero_point ? p_.from.zero_point[position(group)] : kUsualZeroPoint;
    float most = 0;
#pragma unroll
    for (int i = 0; i < kWordElements; ++i) {
      const float element = p_.from.dtype == OCTILE_UINT4 ? int(word >> 4 * i & 15) - zero
                                                          : formats::e2m1::to_float(word, i);
      most = fmaxf(most, fabsf(element));
    }
    return __float_as_uint(most * scale_value(group)) & INT32_MAX;
  }

  OCTILE_DEVICE void pack_scales(int chunk, const uint4 (&blocks)[kChunk / kBlock]) const {
    const int count = p_.shape.per_chunk, bytes = p_.scale_bytes;
    const int64_t first = matrix_ * p_.to.scale_batch_stride +
                          chunk * p_.format.scale_block_stride + int64_t{row_} * count;
    uint8_t* scales = bytes_of(p_.to.scale) + first * bytes;
    for (int i = 0; i < count; ++i) {
      const int group = chunk * count + i;
      const bool exists = group < k_ / p_.group;
      for (int byte = 0; byte < bytes; ++byte)
        scales[i * bytes + byte] = exists ? scale_of(group)[byte] : 0;
      if (p_.from.zero_point)
        bytes_of(p_.to.zero_point)[first + i] = exists ? p_.from.zero_point[position(group)] : 0;
    }
    if (!is_mx() || k_ == 0) return;
    uint32_t& word = *reinterpret_cast<uint32_t*>(scales);
    word = formats::Mxfp4::pack_scales(word, blocks);
  }

  const Params& p_;
  int64_t matrix_;
  int row_, k_;
};

__global__ void __launch_bounds__(32 * kWarps) interleave_kernel(const __grid_constant__ Params p) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (index >= p.warps) return;
  const Row row(p, index);
  uint32_t largest = 0;
  for (int chunk = lane_index(); chunk < ceil_div(p.k, kChunk); chunk += 32)
    largest = larger(largest, row.pack_chunk(chunk));
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_index() == 0) row.store_exponent(largest);
}

}  // namespace

void launch_interleave(const octile_pack_args& args, const octile_operand& to,
                       const octile_format& format) {
  Params p = {args.weight, to, format, packed_shape(format, args.rows, args.k)};
  p.rows = args.rows, p.k = args.k;
  p.group = group_size(format, args.k);
  p.scale_bytes = scale_bytes(format.scale_type);
  p.warps = args.batch * p.shape.rows;
  launch_kernel(reinterpret_cast<const void*>(interleave_kernel),
                {dim3(ceil_div(p.warps, kWarps)), 32 * kWarps, 0, 1, false, args.stream}, p);
}

}  // namespace octile
