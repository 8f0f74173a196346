// Casts the tokens for the mixed-input kernel's e4m3 instances. One scale for a whole token lets
// that kernel leave its sums in WGMMA's accumulators until the end.
//
// There, each lane of a quad decodes one block of a chunk, and word j of it goes into WGMMA j. So
// the cast puts what meets word j of block q at bytes 32j + 4q, for each half of the block in turn.
#pragma once

#include "octile/cast/numerics.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/formats/fragments.cuh"
#include "octile/gemm/mixed/params.hpp"

namespace octile::mixed {

// The same half of each of a chunk's four blocks, as pairs. Past the row's end they are zeros.
struct HalfChunk {
  uint32_t pairs[4][8] = {};

  OCTILE_DEVICE HalfChunk(const char* row, int index, int k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = index / 2 * formats::kChunk + index % 2 * 16 + i / 2 * 32 + i % 2 * 8;
      if (column < k) load_words<4>(row + 2 * int64_t{column}, &pairs[i / 2][i % 2 * 4]);
    }
  }
};

OCTILE_DEVICE float2 to_floats(uint32_t pair, int dtype) {
  if (dtype == OCTILE_FLOAT16) return __half22float2(formats::Halves<__half>::of(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// The largest magnitude of the row that this thread shares. Read as integers, NaNs are the largest.
OCTILE_DEVICE float row_maximum(const CastParams& p, const char* row, int halves) {
  __shared__ float of_warps[kCastThreads / 32];
  uint32_t largest = 0;
  for (int index = threadIdx.x & (p.row_threads - 1); index < halves; index += p.row_threads) {
    const HalfChunk half(row, index, p.k);
#pragma unroll
    for (int i = 0; i < 32; ++i) largest = __vmaxu2(largest, half.pairs[i / 8][i % 8] & 0x7fff7fff);
  }
  const float2 two = to_floats(largest, p.x_dtype);
  const float in_warp = cast::largest_among<32>(max_or_nan(two.x, two.y), p.row_threads);
  if (p.row_threads <= 32) return in_warp;
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const int warps = p.row_threads / 32;
  return cast::largest_among<kCastThreads / 32>(
      of_warps[threadIdx.x / 32 ^ (lane_index() & (warps - 1))], warps);
}

template <class Format>
__global__ void __launch_bounds__(kCastThreads) cast_kernel(const __grid_constant__ CastParams p) {
  wait_for_previous_kernel();
  release_next_kernel();
  const int64_t token =
      (int64_t{blockIdx.x} * kCastThreads + threadIdx.x) >> (__ffs(p.row_threads) - 1);
  const int chunks = ceil_div(p.k, formats::kChunk), first = threadIdx.x & (p.row_threads - 1);
  const int halves = token < (p.count ? *p.count : p.rows) ? 2 * chunks : 0;
  const char* row =
      p.x + (p.row_tokens && halves > 0 ? p.row_tokens[token] : token) * p.x_row_stride;
  const cast::E4m3Block block(row_maximum(p, row, halves));
  if (first == 0 && halves > 0) p.scales[token] = block.scale;
  for (int index = first; index < halves; index += p.row_threads) {
    const HalfChunk half(row, index, p.k);
    char* to = p.data + (token * chunks + index / 2) * formats::kChunk + index % 2 * 16;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t words[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const float2 a = to_floats(half.pairs[q][j], p.x_dtype);
        float2 b = to_floats(half.pairs[q][4 + j], p.x_dtype);
        const bool turns = Format::Narrowing::kInterleaves;
        words[q] = encode_quad<false>(a.x * block.ratio, (turns ? b.x : a.y) * block.ratio,
                                      (turns ? a.y : b.x) * block.ratio, b.y * block.ratio);
      }
      store_words<4>(to + 32 * j, words);
    }
  }
}

}  // namespace octile::mixed
