// Which operands of a GEMM are first folded to FP8 in the workspace.
//
// An a in a decoded format always is. Such a b is decoded in the kernel, once for each tile of
// rows, so it is folded instead where there are many rows.
#pragma once

#include <vector>

#include "launch/fold.hpp"

namespace octile {

struct Folding {
  std::vector<Fold> folds;
  int64_t workspace_bytes = 0;
};

// Checks `args` if an operand is decoded, and rewrites them to the GEMM that follows the folds.
// That gets the rest of the workspace.
Folding plan_folding(octile_gemm_args& args, bool planning);

// Covers the folds of these arguments at every m up to theirs, and for b at any m.
int64_t folding_workspace_bound(const octile_gemm_args& args);

}  // namespace octile
