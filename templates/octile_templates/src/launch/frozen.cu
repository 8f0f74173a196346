// The input's gradient multiplies by a weight's transpose. These kernels transpose an FP8 weight,
// and widen a packed 4-bit one for a GEMM in high precision.
#include <climits>

#include "host/device.hpp"
#include "host/error.hpp"
#include "launch/frozen.hpp"
#include "launch/packed_weight.hpp"
#include "octile/cast/run.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/formats/e2m1.cuh"

namespace octile {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;     // values that a thread widens
constexpr int kTile = 128;  // the rows and columns that a CTA transposes

// CTAs go along the rows, then down them, and then through the matrices.
struct Grid {
  Divisor along, down;

  dim3 of(int64_t matrices) const {
    const double ctas = 1.0 * along.value * down.value * matrices;
    require_support(ctas <= INT_MAX, "the weight has too many tiles; convert it in parts");
    return dim3(ctas);
  }
};

struct WidenParams {
  Grid grid;
  formats::PackedWeight weight;
  char* out;
  int out_dtype;
};

// A packed MXFP4 chunk's word has an exponent, and each block's distance below it: see mxfp4.cuh.
OCTILE_DEVICE float mxfp4_scale(uint32_t word, int block) {
  constexpr uint32_t kNanWord = 0x7fc00000;
  const uint32_t byte = (word >> 23) + formats::e2m1::kHeadroom - (word >> 5 * block & 31);
  return decode_e8m0(word == kNanWord ? kE8m0Nan : byte);
}

// A warp takes 256 columns of one row.
__global__ void __launch_bounds__(kThreads) widen_kernel(const __grid_constant__ WidenParams p) {
  const formats::PackedWeight& w = p.weight;
  uint32_t matrix = blockIdx.x;
  const int column = (p.grid.along.take(matrix) * 32 + threadIdx.x % 32) * kRun;
  const int row = p.grid.down.take(matrix) * (kThreads / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  release_next_kernel();
  if (row >= w.rows || column >= w.k) return;

  const int block = column / formats::kPackedBlock, run = column % formats::kPackedBlock / kRun;
  uint32_t words[4];
  load_words<4>(const_cast<char*>(w.elements.of(matrix)) + int64_t{row} * w.row_stride +
                    block * formats::kPackedBlockBytes,
                words);
  const int64_t entry = int64_t{block / 4} * w.chunk_entries + w.entry(row, block % 4);
  const char* const scale_at = w.scales.of(matrix) + entry * w.entry_bytes;
  float values[kRun], scale;
  if (w.scale_type < OCTILE_SCALES_E8M0) {  // INT4
    scale = decode_scale(w.scale_type, load_scale_bits(w.scale_type, scale_at));
    const int zero = w.zero_points.data ? uint8_t(w.zero_points.of(matrix)[entry]) : 8;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[i] = int(words[i / 2] >> 4 * (run + i % 2 * 4) & 15) - zero;
  } else {
    scale = w.scale_type == OCTILE_SCALES_E8M0
                ? mxfp4_scale(*reinterpret_cast<const uint32_t*>(scale_at), block % 4)
                : cast::unpack<cast::float16>(decode_pair(uint8_t(scale_at[run / 2]), false), 0);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[i] = formats::e2m1::to_float(words[i / 2], run + i % 2 * 4);
  }
  const char* const globals = w.global_scales.of(matrix) + int64_t{row} * w.global_scale_row_stride;
  const float global_scale = w.global_scales.data ? *reinterpret_cast<const float*>(globals) : 1;
#pragma unroll
  for (float& value : values) value = __fmul_rn(__fmul_rn(value, scale), global_scale);
  with_type(p.out_dtype, [&](auto type) {
    const auto packed = cast::pack<decltype(type)>(values);
    char* const to = p.out + ((int64_t{matrix} * w.rows + row) * w.k + column) * sizeof type;
#pragma unroll
    for (int i = 0; i < packed.kWords; i += 4) store_words<4>(to + 4 * i, packed.words + i);
  });
}

struct TransposeParams {
  Grid grid;
  octile_transpose_args args;
};

// A thread loads a word from each of 16 rows, and stores 16 bytes to each of 4 new rows. A warp has
// 8 words of 64 rows, so it reads and writes whole sectors.
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ TransposeParams p) {
  const octile_transpose_args& a = p.args;
  uint32_t matrix = blockIdx.x;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = p.grid.along.take(matrix) * kTile + (warp % 4 * 8 + lane % 8) * 4;
  const int row = p.grid.down.take(matrix) * kTile + (warp / 4 * 4 + lane / 8) * 16;
  wait_for_previous_kernel();
  release_next_kernel();
  if (row >= a.rows || column >= a.cols) return;

  const char* const from =
      static_cast<const char*>(a.data) + matrix * a.batch_stride + row * a.row_stride + column;
  uint32_t words[16] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (row + i < a.rows) words[i] = *reinterpret_cast<const uint32_t*>(from + i * a.row_stride);
  }
  const int64_t pitch = round_up(a.rows, 16);
  char* const to = static_cast<char*>(a.out) + (matrix * a.cols + column) * pitch + row;
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
    const uint32_t pair = byte | (4 + byte) << 4;
    uint32_t turned[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      turned[i] = __byte_perm(__byte_perm(words[4 * i], words[4 * i + 1], pair),
                              __byte_perm(words[4 * i + 2], words[4 * i + 3], pair), 0x5410);
    }
    store_words<4>(to + byte * pitch, turned);
  }
}

}  // namespace

void launch_dequantize_packed(const octile_dequantize_packed_args& args) {
  const Grid grid = {Divisor::of(ceil_div(args.k, 32 * kRun)),
                     Divisor::of(ceil_div(args.rows, kThreads / 32))};
  const WidenParams p = {grid, describe_packed(args.weight, args.format, args.rows, args.k),
                         static_cast<char*>(args.out), args.out_dtype};
  launch_kernel(reinterpret_cast<const void*>(widen_kernel),
                {grid.of(args.batch), kThreads, 0, 1, true, args.stream}, p);
}

void launch_transpose(const octile_transpose_args& args) {
  const Grid grid = {Divisor::of(ceil_div(args.cols, kTile)),
                     Divisor::of(ceil_div(args.rows, kTile))};
  TransposeParams p = {grid, args};
  if (args.batch == 1) p.args.batch_stride = 0;
  launch_kernel(reinterpret_cast<const void*>(transpose_kernel),
                {grid.of(args.batch), kThreads, 0, 1, true, args.stream}, p);
}

}  // namespace octile
