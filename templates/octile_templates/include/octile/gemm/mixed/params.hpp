// What the host tells the mixed-input kernel, and the layout of its shared memory.
//
// The weight's rows take WGMMA's 64-row side, in strips, of which a math warpgroup has one or two,
// and the tokens take its other side. A CTA is its math warpgroups, and then its loader warps.
#pragma once

#include <cuda.h>

#include "octile/common/divisor.hpp"
#include "octile/formats/packed.hpp"

namespace octile::mixed {

constexpr int kStripRows = 64;
constexpr int kLineBytes =
    128;  // of a token in shared memory; 16-bit tokens take two lines a chunk
constexpr int kRoundTokens = 32;  // a warpgroup stores this many tokens at a time
constexpr int kStagingBytes = kRoundTokens * kStripRows * 2;
constexpr int kGatheredTokens = 48;  // the most that the gathering warps take in one pass
constexpr int kMostStages = 8;

// A tile. It travels from the weight's loader to the math warps in its first stage.
struct alignas(16) Work {
  int matrix, first_row;
  int first_token, tokens;  // no tokens means that no tile is left
};

// Offsets in bytes. A stage starts with its tokens, and the first stage starts the memory.
struct Memory {
  int elements, scales, zero_points, row_exponents, work;  // within a stage
  int stage_bytes, stages;
  int barriers, next_tile, staging, carry, token_factors, sources, bytes;

  // Takes as many stages as fit `limit` bytes. A CTA needs at least two.
  static Memory plan(int rows, int warpgroups, int tile_tokens, int token_element_bytes,
                     int carry_registers, const formats::PackedWeight& weight, int limit) {
    const int entries = rows * weight.row_entries();
    Memory m = {};
    m.elements = tile_tokens * formats::kChunk * token_element_bytes;
    m.scales = m.elements + rows * formats::kChunkBytes;
    m.zero_points = m.scales + entries * weight.entry_bytes;
    m.row_exponents = m.zero_points + (weight.zero_points.data ? entries : 0);
    m.work = m.row_exponents + rows;
    m.stage_bytes = round_up(m.work + int(sizeof(Work)), 1024);
    m.next_tile = 2 * kMostStages * 8 + 64;  // two barriers a stage, and one a warpgroup
    m.staging = m.next_tile + 64;
    m.carry = m.staging + warpgroups * kStagingBytes;
    const int carried = token_element_bytes == 1 ? larger(tile_tokens / 4 - carry_registers, 0) : 0;
    m.token_factors = m.carry + warpgroups * 128 * carried * 4;
    m.sources = m.token_factors + warpgroups * round_up(tile_tokens, kRoundTokens) * 4;
    m.bytes = m.sources + round_up(tile_tokens, kGatheredTokens) * 4;
    m.stages = smaller((limit - m.bytes) / m.stage_bytes, kMostStages);
    for (int* offset :
         {&m.staging, &m.carry, &m.token_factors, &m.sources, &m.barriers, &m.next_tile, &m.bytes})
      *offset += m.stages * m.stage_bytes;
    return m;
  }

  // Under split-K, the stages also receive the other CTAs' sums.
  bool fits_splits(int rows, int tile_tokens, int splits) const {
    const int slots = ceil_div(rows / kStripRows, splits) * (splits - 1);
    return slots * tile_tokens * kStripRows * 4 <= barriers;
  }
};

// The sorted rows of an expert layer. With null `ends`, the problem is dense.
struct Groups {
  const int32_t *ends, *matrices;
  int count;
  int32_t* tile_counter;  // tiles after a CTA's first are drawn from it; it starts at 0
};

struct Params {
  // Bytes [matrices, rows, K / 2] in boxes of 64 x the tile's rows, or half of them if it is gated.
  CUtensorMap weight_map;
  // [1, tokens, K] in boxes of 128 bytes x token_box, unless the tokens are gathered.
  CUtensorMap token_map;
  formats::PackedWeight weight;
  Memory memory;
  Groups groups;
  int tokens;
  int tile_rows, warpgroups;
  Divisor tile_tokens;  // a width that the kernel was compiled for
  int token_box;        // it divides tile_tokens and 8 divides it, or it is `tokens`
  Divisor row_tiles;
  // Dense tiles go down this many tiles of tokens, then on to the next rows. It divides their
  // number.
  Divisor band_tiles;
  // The CTAs of a cluster, which share K: at most its chunks. Above 1, each cluster has one tile.
  Divisor splits;
  bool reads_early;  // the weight and the groups may be read before the previous kernel ends
  bool gated;        // the weight's halves are the gate and up, and `out` gets their activation
  bool out_aligned;  // out has 16-bit values and no `accumulate`; rows start and end on 16 bytes
  bool is_plain;     // out_aligned, and neither activated nor with row_weights
  uint64_t weight_hint, token_hint;  // L2 eviction policies

  // If row_tokens is set, row r is row row_tokens[r] of x, and token_map is unused.
  const int32_t* row_tokens;
  const char* x;
  uint32_t x_row_stride, x_row_bytes;  // multiples of 16

  const float* token_scales;  // of e4m3 tokens, gathered as they are
  const float* row_weights;   // if set, they multiply each row's product, before the bias
  Floats bias;                // [matrices, weight.rows], if set
  octile_output out;
  octile_activation activation;
};

// The cast of the tokens to e4m3, with one scale each. Its rows are K rounded up to
// whole chunks, in the order that the format's decoder gives.
struct CastParams {
  const char* x;
  int64_t x_row_stride;  // in bytes; rows start on 16 bytes, and hold a multiple of 8 values
  int x_dtype, k;        // bfloat16 or float16
  int rows, row_threads;
  const int32_t* row_tokens;  // if set, row r is row row_tokens[r] of x
  const int32_t* count;  // if set, rows from here on are left out; it may be read after the wait
  char* data;
  float* scales;
};

constexpr int kCastThreads = 256;  // of a CTA, which takes whole rows

// The threads that share a row. Each takes half a chunk at a time.
constexpr int cast_row_threads(int k) {
  int threads = 2;
  while (threads < kCastThreads && threads * (formats::kChunk / 2) < k) threads *= 2;
  return threads;
}

}  // namespace octile::mixed
