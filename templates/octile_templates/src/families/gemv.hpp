// Launches a gemv instance.
#pragma once

#include "families/gemm.hpp"
#include "octile/gemm/gemv/params.hpp"
#include "problem/gemm.hpp"

namespace octile::gemv {

// The fewest warps that take K in as few rounds as all of the variant's would.
int warps_for(const Problem& problem, const Variant& variant);

void launch(const octile_gemm_args& args, const Problem& problem, const GemmInstance& instance);

}  // namespace octile::gemv
