// A linear layer's first launch: the cast of its input into the workspace.
#pragma once

#include <octile.h>

namespace octile {

struct InputCast {
  octile_cast_args args;
  int64_t workspace_bytes;
};

// Checks the high-precision `a`, and makes `args` the GEMM on its cast, with the rest of the
// workspace.
InputCast split_off_cast(octile_gemm_args& args, bool planning);

}  // namespace octile
