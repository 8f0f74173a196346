// What is first converted to FP8 in the workspace, before a GEMM.
//
// A linear layer casts its input. An a in a decoded format is folded. Such a b is decoded in the
// kernel, once for each tile of rows, so it is folded instead where there are many rows.
#pragma once

#include <optional>
#include <vector>

#include "launch/convert.hpp"

namespace octile {

struct Preparation {
  std::optional<octile_cast_args> cast;
  std::vector<Fold> folds;
  int64_t workspace_bytes = 0;
};

// Checks the operands that it converts, and rewrites `args` to the GEMM on the results. That gets
// the rest of the workspace. With `casts`, a is in high precision.
Preparation prepare(octile_gemm_args& args, bool casts, bool planning);

// Covers the preparation at every m up to this one, and the GEMM and a fold of b at any m.
int64_t workspace_bound(octile_gemm_args args, bool casts);

}  // namespace octile
