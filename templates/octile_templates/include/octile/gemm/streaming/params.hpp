// What the host tells the streaming kernel.
//
// blockIdx.x counts tiles of the weight's rows. A CTA's warps share a tile's K, and add their sums
// through shared memory.
#pragma once

#include "octile/formats/packed.hpp"
#include "octile/moe/route/params.hpp"

namespace octile::streaming {

constexpr int kStripRows = 16;
constexpr int kSumsPadding = 4;  // floats after each token's sums, against bank conflicts

// What blockIdx.y counts, and so which tokens and matrices a CTA multiplies.
enum Step : int {
  kDense,   // tiles of tokens
  kSorted,  // the groups of an expert layer's sorted rows
  kGateUp,  // a router's choices: the choice's token times its expert
  kDown,    // tokens: the weighted sum over the token's choices, each times its expert
};

// Bytes to fetch into L2 from the chosen experts' second weight. Each CTA of the first step fetches
// a piece of its own choice's expert.
struct NextWeight {
  formats::PackedTensor elements, scales;
  uint32_t element_bytes, scale_bytes;  // of one expert; multiples of 16, or 0 for none
  uint32_t element_piece, scale_piece;  // multiples of 16
};

struct Params {
  formats::PackedWeight weight;
  const char* x;         // rows start on 16 bytes, and hold a multiple of 8 values
  int64_t x_row_stride;  // in bytes
  Step step;
  int tokens;          // under kDense
  Divisor slot_warps;  // the warps that share one matrix's K; under kDown the rest take other slots
  bool reads_early;    // the weight and the choices may be read before the previous kernel ends
  bool gated;          // the weight's halves are the gate and up, and `out` gets their activation
  bool prefetches;     // a CTA first fetches its rows into L2; they must be contiguous
  octile_output out;   // a row for each token, or under kGateUp for each choice
  Floats bias;         // [matrices, weight.rows], if set
  const int32_t *ends, *matrices,
      *row_tokens;  // under kSorted; if row_tokens is set, x is gathered
  route::Choices choices;
  Floats input_weights,
      output_weights;  // if set, they multiply each row of x before and after the bias
  octile_activation activation;
  NextWeight next;
};

constexpr int shared_bytes(int warps, int tokens, int tile_rows) {
  return warps * tokens * (tile_rows + kSumsPadding) * sizeof(float);
}

}  // namespace octile::streaming
