// The checks of octile_select_experts.
#pragma once

#include <octile.h>

namespace octile::router {

inline bool only_normalizes(const octile_select_experts_args& args) {
  return args.norm_weight && args.experts == 0 && args.top_k == 0;
}

// Throws on arguments that break the interface's rules. Only planning accepts NULL pointers.
void check(const octile_select_experts_args& args, bool planning);

// Throws if a result, or the part of the workspace that the plan uses, overlaps another argument.
void check_overlaps(const octile_select_experts_args& args, int shared_experts,
                    int64_t workspace_bytes);

}  // namespace octile::router
