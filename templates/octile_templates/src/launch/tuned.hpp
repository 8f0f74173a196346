// The host side of the tuned kernels.
#pragma once

#include "launch/gemm_instance.hpp"
#include "octile/tuned/params.hpp"
#include "problem/gemm.hpp"

namespace octile::tuned {

// The tiling, the grid and the split of K. The routing's address is left for the launch to fill in.
Schedule make_schedule(const Problem& problem, const GemmInstance& instance,
                       const Settings& settings);

// The workspace that stream-K needs.
int64_t partials_bytes(const Schedule& schedule, const Variant& variant);

void launch(const octile_gemm_args& args, const Problem& problem, const GemmInstance& instance,
            const Settings& settings);

}  // namespace octile::tuned
