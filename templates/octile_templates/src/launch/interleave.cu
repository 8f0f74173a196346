#include "host/device.hpp"
#include "launch/interleave.hpp"
#include "octile/formats/mxfp4.cuh"

namespace octile {
namespace {

constexpr int kThreads = 256;

struct Params {
  octile_operand from, to;
  Scales scales;
  int rows, padded_rows, k, k_blocks;
  int64_t words;
};

OCTILE_DEVICE uint4 interleave(const uint4& block) {
  using packed_mxfp4::move_signs;
  return {move_signs(__byte_perm(block.x, block.z, 0x5410)),
          move_signs(__byte_perm(block.x, block.z, 0x7632)),
          move_signs(__byte_perm(block.y, block.w, 0x5410)),
          move_signs(__byte_perm(block.y, block.w, 0x7632))};
}

OCTILE_DEVICE uint4* blocks_of(const octile_operand& operand, int64_t matrix, int row) {
  return reinterpret_cast<uint4*>(static_cast<char*>(const_cast<void*>(operand.data)) +
                                  matrix * operand.batch_stride + row * operand.row_stride);
}

// Returns the scale word of a row's 128 columns.
OCTILE_DEVICE uint32_t pack_columns(const Params& p, int64_t matrix, int row, int k_block) {
  const uint32_t published = load_mx_word(
      p.scales, p.scales.of_row(matrix, row) + k_block * p.scales.k_stride, p.k - 128 * k_block);
  int bytes[4], largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bytes[i] = published >> 8 * i & 255;
    const int index = 4 * k_block + i;
    if (index >= p.k / kMxBlock) continue;
    const uint4 block = blocks_of(p.from, matrix, row)[index];
    blocks_of(p.to, matrix, row)[index] = interleave(block);
    const bool is_zero = !((block.x | block.y | block.z | block.w) & packed_mxfp4::kMagnitudes);
    if (!is_zero || bytes[i] == 255) largest = larger(largest, bytes[i]);
  }
  return packed_mxfp4::scale_word(bytes, largest);
}

// A thread for each scale word.
__global__ void __launch_bounds__(kThreads) interleave_kernel(const __grid_constant__ Params p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.words) return;
  const int row = index % p.padded_rows;
  const int64_t column = index / p.padded_rows;
  reinterpret_cast<uint32_t*>(const_cast<float*>(p.to.scale))[index] =
      row < p.rows ? pack_columns(p, column / p.k_blocks, row, column % p.k_blocks) : 0;
}

}  // namespace

void launch_interleave(const octile_pack_args& args, const octile_operand& to) {
  Params p = {args.weight, to,
              describe_scales(args.weight, args.format, args.rows, args.k, args.batch)};
  p.rows = args.rows, p.padded_rows = round_up(args.rows, 4);
  p.k = args.k, p.k_blocks = ceil_div(args.k, 128);
  p.words = args.batch * p.k_blocks * p.padded_rows;
  launch_kernel(reinterpret_cast<const void*>(interleave_kernel),
                {dim3(ceil_div(p.words, kThreads)), kThreads, 0, 1, false, args.stream}, p);
}

}  // namespace octile
