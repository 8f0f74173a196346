// The launches of one chunk of an expert layer.
#pragma once

#include "families/gemm.hpp"
#include "families/layer.hpp"

namespace octile {

struct MoeGemm {
  Problem problem;
  const GemmInstance* instance;
  Settings settings;
};

// An instance for the whole layer, or two GEMMs, or neither if the result is all zeros.
struct MoeLaunches {
  const LayerInstance* whole;
  MoeGemm gate_up, down;
  int sm_count;
  bool limits_sms;

  MoeSteps steps() const { return {gate_up.problem.epilogue, gate_up.problem.gathers != 0}; }
  int count() const {
    if (whole) return whole->family->launch_count();
    return !gate_up.instance ? 1 : steps().fuses_activation() ? 4 : 5;
  }
};

// `args` and `problem` are the chunk's.
void launch_moe(const octile_moe_args& args, const MoeProblem& problem,
                const MoeLaunches& launches);

}  // namespace octile
