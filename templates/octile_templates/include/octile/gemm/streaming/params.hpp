// What the host tells the streaming kernel.
//
// blockIdx.x counts tiles of the weight's rows. A CTA's warps share a tile's K, and add their sums
// through shared memory.
#pragma once

#include "octile/formats/packed.hpp"
#include "octile/moe/route/params.hpp"

namespace octile::streaming {

constexpr int kStripRows = 16, kTileTokens = 8;
constexpr int kSumsPadding = 4;  // floats after each token's sums, against bank conflicts

// What blockIdx.y counts, and so which tokens and matrices a CTA multiplies. Each step is compiled
// on its own, since a warp's set-up takes about as long as its share of the products.
enum Step : int {
  kDense,        // tiles of tokens
  kGateUp,       // a router's choices: the choice's token times its expert, activated
  kDown,         // tokens: the weighted sum over the token's choices, each times its expert
  kDenseGateUp,  // tiles of tokens, activated
};

constexpr bool is_dense(int step) { return step == kDense || step == kDenseGateUp; }

struct Params {
  formats::PackedWeight weight;
  const char* x;         // rows start on 16 bytes, and hold a multiple of 8 values
  int64_t x_row_stride;  // in bytes
  int tokens;            // in the dense steps
  Divisor slot_warps;  // the warps that share one matrix's K; under kDown the rest take other slots
  bool reads_early;    // the weight and the choices may be read before the previous kernel ends
  octile_output out;   // a row for each token, or under kGateUp for each choice
  Floats bias;         // [matrices, weight.rows], if set
  route::Choices choices;
  // If set, they multiply a choice's product: before the bias under kGateUp, after it under kDown.
  Floats choice_weights;
  octile_activation activation;
};

constexpr int shared_bytes(int warps, int tokens, int tile_rows) {
  return warps * tokens * (tile_rows + kSumsPadding) * sizeof(float);
}

}  // namespace octile::streaming
