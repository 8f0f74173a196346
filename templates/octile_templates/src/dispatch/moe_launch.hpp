// The launches of one chunk of an expert layer.
#pragma once

#include "dispatch/moe_workspace.hpp"
#include "families/direct.hpp"
#include "families/gemm.hpp"

namespace octile {

struct MoeGemm {
  Problem problem;
  const GemmInstance* instance;
  Settings settings;
};

// A direct instance, two GEMMs, or neither if the result is all zeros.
struct MoeLaunches {
  const direct::Instance* direct;
  MoeGemm gate_up, down;
  int sm_count;
  bool limits_sms;

  MoeSteps steps() const {
    return {direct != nullptr, gate_up.problem.gated != 0, gate_up.problem.gathers != 0};
  }
  int count() const { return direct ? 2 : !gate_up.instance ? 1 : steps().gated ? 4 : 5; }
};

// The shared memory of the direct kernels' larger operand.
int64_t direct_shared_bytes(const MoeProblem& problem);

// `args` and `problem` are the chunk's.
void launch_moe(const octile_moe_args& args, const MoeProblem& problem,
                const MoeLaunches& launches);

}  // namespace octile
