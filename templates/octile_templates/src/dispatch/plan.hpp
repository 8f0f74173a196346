// A GEMM's choice of kernel, and the launches that carry it out. With `casts`, a is in high
// precision.
#pragma once

#include "dispatch/selector.hpp"

namespace octile {

// Returns the choice, and the bytes of workspace that the whole call takes.
std::pair<Choice, int64_t> plan_gemm(octile_gemm_args args, bool casts);

// Nothing is launched until everything has been checked.
void run_gemm(octile_gemm_args args, bool casts);

}  // namespace octile
