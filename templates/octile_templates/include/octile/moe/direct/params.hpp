// What the host tells the direct kernels, which run an expert layer for a few tokens.
#pragma once

#include "octile/common/scales.hpp"
#include "octile/moe/route/params.hpp"

namespace octile::direct {

constexpr int kTileRows = 16;  // of a weight; in a gated tile, 8 gate rows and their up rows
constexpr int kDepth = 2;      // the K blocks that a warp has in flight
constexpr int kRunBlocks = 32 - kDepth;  // the K blocks that a warp locates at once, one a lane

// A plain kernel takes only the usual types. The general one takes all, and needs 128 registers a
// thread, which leaves an SM room for 512 threads.
OCTILE_HOST_DEVICE constexpr int most_threads(int threads, bool is_plain) {
  return is_plain ? threads : smaller(threads, 512);
}

// Strides count bytes, and offsets within one expert's matrix fit 32 bits.
struct Matrices {
  const char* data;
  const char* scale;
  int64_t batch_stride, scale_batch_stride;
  uint32_t row_stride, scale_row_stride, scale_k_stride;
  int scale_type;
  int scale_shift;          // log2 of the rows that share a scale
  int32_t scale_mx_stride;  // this and the next field are as in Scales
  bool scales_as_words;
};

// The first launch reads a row of `x` for each token, and writes a row of `out` for each choice.
// The second reads a row for each choice, and writes one for each token.
struct Params {
  route::Choices choices;
  route::Input x;
  Matrices matrices;
  Floats choice_weights;  // if this launch applies them
  Floats bias;            // [experts, rows], if set
  octile_activation activation;
  octile_output out;
  int rows;                     // of a matrix
  int tile_step, lower_offset;  // the rows to the next tile, and to a tile's second 8
  Divisor row_tiles, blocks;    // of a matrix
  int tiles;                    // for all rows of `out`
  int tile_blocks;              // in the second launch, those of all of a token's experts
};

}  // namespace octile::direct
