// What the host tells the router's kernels. A product leaves partial logits in the workspace, one
// set for each part of K, and a second launch adds them up and chooses the experts.
#pragma once

#include "octile/common/divisor.hpp"
#include "octile/common/floats.hpp"

namespace octile::router {

constexpr int kRun = 8;  // a thread's neighbouring columns

// Rows start on 16 bytes, and the stride counts bytes.
struct Rows {
  char* data;
  int64_t stride;

  OCTILE_HOST_DEVICE char* at(int row) const { return data + row * stride; }
};

// The parts of a logit lie kBand floats apart, so that one address serves for all of them.
constexpr int kBand = 32;

struct Partials {
  float* logits;   // [tokens, pitch / kBand, splits, kBand]
  float* squares;  // [tokens, splits] if the product took the norm's input, and else null
  int splits, tokens;
  int pitch;  // the experts, rounded up to whole bands; the spare columns hold anything

  OCTILE_HOST_DEVICE float* logit(int token, unsigned expert, int split = 0) const {
    return logits + int64_t{token} * (splits * pitch) +
           ((expert / kBand * splits + split) * kBand + expert % kBand);
  }
  OCTILE_HOST_DEVICE float* squares_of(int token) const { return squares + token * splits; }
};

struct Norm {
  Rows x, residual, normed;  // the residual may be null
  Floats weight;
  int hidden;
  float eps, inverse_hidden;
};

constexpr int kMostThreads = 1024;
constexpr int kSplitBatch = 8;  // the parts of K that a thread loads at once

// The product for a few tokens. A CTA takes one part of K for kFewTile experts and as many tokens.
constexpr int kFewTile = 16, kFewStep = 4 * kRun, kFewWarps = 16;
constexpr int kFewPitch = kFewTile + 4;  // of a token's sums, which avoids bank conflicts

struct FewParams {
  Rows x, residual, router, norm_weight;
  Partials out;
  int experts, hidden;
  int split_columns, warp_columns;  // multiples of kFewStep
};

// The product for many tokens. A stage holds kTileK columns of kTileExperts experts, and then of
// each warpgroup's tokens.
constexpr int kTileExperts = 128, kTileK = 64, kTileRowBytes = 2 * kTileK;
constexpr int kWarpgroupTokens = 64, kMostWarpgroups = 4;
constexpr int kMostStages = 6, kStageAlignment = 1024;

struct TiledParams {
  Partials out;
  int tile_tokens, tile_experts;
  int stages, stage_bytes, loaded_bytes;
  Divisor expert_tiles, blocks;  // `blocks` counts the K blocks of a row
  int steps, split_steps;        // a step is one K block of one pair of terms
  uint32_t term_pairs;           // four bits a pair: x's term, plus 4 times the router's
};

// Tensor cores take 16-bit values of one type. Other operands become sums of bfloat16 terms.
OCTILE_HOST_DEVICE constexpr int terms_of(int dtype) {
  return dtype == OCTILE_BFLOAT16 ? 1 : dtype == OCTILE_FLOAT16 ? 2 : 3;
}

constexpr int kTermsThreads = 256;

struct TermsParams {
  Rows from;
  char* to;  // contiguous [terms, rows, hidden]
  int dtype, rows, hidden;
};

// There are two ways to choose. `choose_by_cta` has a CTA for each token and a thread for each
// expert, and is the quicker for a few tokens. `choose_by_warp` has a warp for each token.
constexpr int kMostSharedExperts = 32;  // a warp writes them at once
constexpr int kMostCtaTopK = 32, kChooseWarps = 8;
constexpr int kRankBatch = 16;  // by CTA: the listed experts that a thread compares with at once

// By CTA, a thread has two entries of 8 bytes and three words, and a batch of entries pads the
// list.
constexpr int cta_choice_bytes(int threads) { return 28 * threads + 8 * kRankBatch; }

struct ChooseParams {
  Partials in;
  Floats bias, selection_bias;
  const uint8_t* is_padding;
  int32_t* ids;
  float* weights;
  int experts, top_k, scoring, renormalizes;
  float scale;
  int shared_experts;  // they follow a token's top_k in `ids` and `weights`
  int groups, top_groups;
  Divisor group_size;
  Norm norm;        // by CTA, where `in` has squares
  Divisor quads;    // by warp: a token's runs of four experts
  int group_shift;  // by warp: log2 of the lanes that share a group
  int cta_tokens;   // by warp

  OCTILE_HOST_DEVICE int slots() const { return top_k + shared_experts; }

  // By warp, the shared memory of one token: three words for each expert, and one for each choice.
  OCTILE_HOST_DEVICE int token_words() const { return 3 * in.pitch + round_up(top_k, 4); }
};

}  // namespace octile::router
