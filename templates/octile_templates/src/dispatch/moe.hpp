// The plan of an expert layer: its chunks of tokens, and each chunk's launches and workspace.
#pragma once

#include "dispatch/selector.hpp"

namespace octile {

// Where one chunk keeps its intermediates, as offsets in bytes. Buffers that are never live at once
// share their memory.
struct MoeWorkspace {
  int64_t rows, row_tokens, row_experts, ends, group_experts, tile_counters;
  int64_t row_weights;  // with uncast tokens and weights_on_input
  int64_t x, x_scales;  // the cast input: a row for each choice, or each token if it is gathered
  int64_t gate_up;      // the first GEMM's bfloat16 result, unless its epilogue activates it
  int64_t h, h_scales;  // the activation: cast, or in bfloat16 if the tokens are uncast
  int64_t h_cast;       // where the second GEMM casts that, if it does; the first casts into x
  int64_t y;            // the second GEMM's result
  int64_t bytes;
  int scale_pitch;  // of column-major scales
};

// The bytes into which GEMMs on uncast input cast the tokens and the activation, if they do.
struct CastBytes {
  int64_t x = 0, h = 0;
};

MoeWorkspace lay_out_workspace(const MoeProblem& problem, const MoeSteps& steps,
                               const CastBytes& casts);

struct MoeGemm {
  Problem problem;
  const GemmInstance* instance;
  Settings settings;
};

// An instance for the whole layer, or two GEMMs, or neither if the result is all zeros.
struct MoeLaunches {
  const LayerInstance* whole;
  MoeGemm gate_up, down;

  MoeSteps steps() const {
    return {gate_up.problem.epilogue, gate_up.problem.gathers != 0, gate_up.problem.is_uncast()};
  }
  bool takes_uncast() const { return whole ? whole->takes_uncast : steps().uncast; }
  // The workspace of a plan with two GEMMs. It is empty for any other plan.
  MoeWorkspace workspace(const MoeProblem& problem) const;
  int count() const {
    if (whole) return whole->family->launch_count();
    if (!gate_up.instance) return 1;
    return (steps().fuses_activation() ? 4 : 5) + gate_up.instance->casts() +
           down.instance->casts();
  }
};

// `args` and `request` are the chunk's.
void launch_moe(const octile_moe_args& args, const MoeRequest& request,
                const MoeLaunches& launches);

struct MoeChoice {
  MoeLaunches launches = {};
  int64_t workspace_bytes = 0;
  double estimated_us = 0;
  Basis basis = Basis::kCostModel;
  Match<LayerRule> match = {};  // under Basis::kRule
};

// Plans one chunk as a whole: by a measured rule if one fits, else by the shortest estimate over
// all ways to feed, activate and multiply. Throws, with the reason, if nothing in this library can
// run the request.
MoeChoice select_moe(const MoeRequest& request, const Device& device);

// The chunks run one after another, in the same workspace.
struct MoePlan {
  int full_chunks, last_tokens;  // the last chunk is never empty, unless the layer is
  MoeChoice full, last;

  const MoeChoice& first() const { return full_chunks > 0 ? full : last; }
  int64_t workspace_bytes() const { return larger(full.workspace_bytes, last.workspace_bytes); }
};

MoePlan find_moe_plan(const MoeRequest& request, const Device& device);

// Covers the plans of this request for up to its number of tokens.
int64_t moe_workspace_bound(const MoeRequest& request, const Device& device);

void run_moe_plan(octile_moe_args args, MoeRequest request, const MoePlan& plan);

}  // namespace octile
