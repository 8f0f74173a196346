// The host side of the tuned kernels.
#pragma once

#include "families/gemm.hpp"
#include "octile/gemm/tuned/params.hpp"
#include "problem/gemm.hpp"

namespace octile::tuned {

// The tiling, the grid and the split of K. The routing's address is left for the launch to fill in.
Schedule make_schedule(const Problem& problem, const GemmInstance& instance,
                       const Settings& settings);

// The workspace that stream-K needs.
int64_t partials_bytes(const Schedule& schedule, const Variant& variant);

// What an expert layer adds to a grouped GEMM.
struct LayerPart {
  const int32_t* group_experts;  // args.groups lists the ends of only these
  int groups;
  bool routing_is_ready;
  int32_t* tile_counter;  // zeroed by the sort
  Fusion fusion;
};

void launch(const octile_gemm_args& args, const Problem& problem, const GemmInstance& instance,
            const Settings& settings, const LayerPart* layer = nullptr);

}  // namespace octile::tuned
