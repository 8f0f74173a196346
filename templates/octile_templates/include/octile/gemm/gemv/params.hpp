// What the host hands to a gemv kernel, and what it knows about one.
#pragma once

#include "octile/common/scales.hpp"

namespace octile::gemv {

constexpr int kBlockK = 128;
constexpr int kMostWarps = 16;
constexpr int kSumsPadding = 4;  // floats between tokens in shared memory, to avoid bank conflicts

struct Variant {
  const void* kernel;
  const void* plain_kernel;  // needs Scales::as_words, and MX weights from octile_pack
  int batch_blocks;          // K blocks that a warp loads at once
  int warps;                 // the most warps that share K
};

struct Operand {
  const char* data;
  int64_t row_stride;
  Scales scales;
};

struct Params {
  Operand a, b;
  int m, n, k;
  bool constant_b;  // b may be loaded before the previous kernel ends
  octile_output out;
  Floats bias;
};

}  // namespace octile::gemv
