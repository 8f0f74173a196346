// Presents a collective kernel to the dispatcher.
#pragma once

#include "families/gemm.hpp"
#include "octile/gemm/collective/problem.hpp"

namespace octile::collective {

// Both throw for settings and sizes that CUTLASS would alter silently or get wrong.
int64_t checked_workspace_bytes(const Kernel&, const octile_gemm_args&, const Settings&);
void checked_launch(const Kernel&, const octile_gemm_args&, const Settings&);

template <const Kernel& kKernel>
constexpr CollectiveKernel adapt(int out_alignment, int scale_alignment) {
  return {out_alignment, scale_alignment,
          [](const octile_gemm_args& args, const Settings& settings) {
            return checked_workspace_bytes(kKernel, args, settings);
          },
          [](const octile_gemm_args& args, const Settings& settings) {
            checked_launch(kKernel, args, settings);
          }};
}

}  // namespace octile::collective
