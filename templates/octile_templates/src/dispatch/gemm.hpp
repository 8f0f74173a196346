// A GEMM call from its arguments to its launches. With `casts`, a is in high precision.
#pragma once

#include "dispatch/selector.hpp"
#include "launch/convert.hpp"

namespace octile {

// The conversions to FP8 in the workspace that precede a GEMM. A linear layer casts its input,
// unless its instance takes that uncast. If `a` needs decoding, as MX does, it is always folded.
// Kernels can decode `b` themselves, but do so again for each tile of rows, so `b` is folded
// instead where there are many rows.
struct Preparation {
  std::optional<octile_cast_args> cast;
  std::vector<Fold> folds;
  std::optional<Widening> widening;  // of a linear's packed 4-bit weight, if it has very many rows
  int64_t workspace_bytes = 0;
};

// Checks the operands that it converts, and rewrites `args` to the GEMM on the results. That gets
// the rest of the workspace.
Preparation prepare(octile_gemm_args& args, bool casts, const Device& device, bool planning);

// Covers the preparation at every m up to this one, and the GEMM and a fold of b at any m.
int64_t workspace_bound(octile_gemm_args args, bool casts);

// Returns the choice, and the bytes of workspace that the whole call takes.
std::pair<Choice, int64_t> plan_gemm(octile_gemm_args args, bool casts);

// Nothing is launched until everything has been checked.
void run_gemm(octile_gemm_args args, bool casts);

// The same two for a linear layer whose packed 4-bit kernel also applies an activation.
std::pair<Choice, int64_t> plan_activated(const octile_gemm_args& args,
                                          const octile_activation& activation);
void run_activated(const octile_gemm_args& args, const octile_activation& activation);

}  // namespace octile
