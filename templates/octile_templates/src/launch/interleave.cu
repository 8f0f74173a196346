#include "catalog/decoders.cuh"
#include "host/device.hpp"
#include "launch/convert.hpp"

namespace octile {
namespace {

constexpr int kThreads = 256;

struct Params {
  octile_operand from, to;
  Scales scales;
  int rows, padded_rows, k, k_blocks;
  int64_t words;
};

// A thread packs 128 columns of a row, and writes their scale word.
template <class Format>
__global__ void __launch_bounds__(kThreads) interleave_kernel(const __grid_constant__ Params p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.words) return;
  const int row = index % p.padded_rows, block = index / p.padded_rows % p.k_blocks;
  const int64_t matrix = index / p.padded_rows / p.k_blocks;
  const auto elements_of = [&](const octile_operand& operand) {
    char* data = static_cast<char*>(const_cast<void*>(operand.data));
    return reinterpret_cast<uint4*>(data + matrix * operand.batch_stride +
                                    row * operand.row_stride) +
           block * Format::kElementBits;
  };
  uint32_t word = 0;
  if (row < p.rows) {
    const int columns = p.k - 128 * block;
    const char* scales = p.scales.of_row(matrix, row) + block * p.scales.k_stride;
    word = Format::scale_word(p.scales.type, Format::load_scale_bits(p.scales, scales, columns));
    word = Format::pack_columns(elements_of(p.from), elements_of(p.to), word, columns);
  }
  reinterpret_cast<uint32_t*>(const_cast<float*>(p.to.scale))[index] = word;
}

}  // namespace

void launch_interleave(const octile_pack_args& args, const octile_operand& to) {
  Params p = {args.weight, to,
              describe_scales(args.weight, args.format, args.rows, args.k, args.batch)};
  p.rows = args.rows, p.padded_rows = round_up(args.rows, 4);
  p.k = args.k, p.k_blocks = ceil_div(args.k, 128);
  p.words = args.batch * p.k_blocks * p.padded_rows;
  with_decoder(format_of(args.weight, args.format), [&](auto format) {
    if constexpr (format.kInterleaves) {
      launch_kernel(reinterpret_cast<const void*>(interleave_kernel<decltype(format)>),
                    {dim3(ceil_div(p.words, kThreads)), kThreads, 0, 1, false, args.stream}, p);
    }
  });
}

}  // namespace octile
