// What the host tells the direct kernels, which run an expert layer for a few tokens.
#pragma once

#include "octile/common/scales.hpp"
#include "octile/moe/route/params.hpp"

namespace octile::direct {

constexpr int kMostChoices = 64;
// 128 elements and their scale, in shared memory.
constexpr int kBlockBytes = 2 * route::kBlock + sizeof(float);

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

struct Params {
  route::Choices choices;
  route::Input x;
  route::GateUp gate_up;                 // one row for each choice, unsorted
  Matrices matrices;                     // this launch's weights
  Floats input_weights, output_weights;  // one of the two is set
  Floats down_bias;
  octile_output out;
  int tokens, depth;      // `depth` is the matrix's K
  Divisor pairs, blocks;  // the matrix's pairs of rows, and its K blocks
  int prefetch_blocks;  // the blocks that each warp of the second launch prefetches before its wait
};

}  // namespace octile::direct
