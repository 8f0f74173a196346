// A checked call of the expert layer, reduced to what its plan depends on.
#pragma once

#include "problem/gemm.hpp"
#include "problem/uncast.hpp"

namespace octile {

// Holds no padding, so equal problems have equal bytes.
struct MoeProblem {
  InputPath path;
  int32_t tokens, top_k, experts, all_experts;
  int32_t hidden, inner;
  int32_t x_dtype;
  WeightForm gate_up, down;
  int16_t weights_on_input, ungated;
  int32_t narrow_x, narrow_weights;  // offsets in a chunk of x, or in one expert, fit 32 bits

  bool is_empty() const { return tokens == 0 || hidden == 0; }
  bool gives_zeros() const { return top_k == 0 || experts == 0 || all_experts == 0; }
  bool is_cast() const { return is_fp8(x_dtype); }
  int parts() const { return ungated ? 1 : 2; }  // of gate_up
  int gate_up_rows() const { return parts() * inner; }
  int choices() const { return tokens * top_k; }  // the (token, expert) pairs of a chunk
  int listed_groups() const { return smaller(experts, choices()); }

  // With even routing, the number of choices for this rank's experts, and of experts that get any.
  double expected_rows() const;
  double expected_experts() const;
};

// Throws on arguments that break the interface's rules. Only planning accepts NULL pointers.
MoeProblem check_moe(const octile_moe_args& args, bool planning);

// Throws if out, or the part of the workspace that the plan uses, would overwrite an argument.
void check_overlaps(const octile_moe_args& args, const MoeProblem& layer, int64_t workspace_bytes);

// How a layer's first GEMM loads its tokens, and what it writes.
struct MoeSteps {
  int epilogue;
  bool gathers;
  bool uncast = false;  // it takes the tokens as they are, and writes the activation in bfloat16

  bool fuses_activation() const { return kEpilogues[epilogue].activates; }
  bool takes_gate_and_up() const { return fuses_activation() && kEpilogues[epilogue].parts == 2; }
};

// The index of the epilogue that activates a gate and its up.
int gated_epilogue();

// Uncast tokens are always gathered, and activated in the first GEMM's epilogue.
inline MoeSteps uncast_steps() { return {gated_epilogue(), true, true}; }

// The two grouped GEMMs of one chunk.
Problem gate_up_problem(const MoeProblem& layer, const MoeSteps& steps);
Problem down_problem(const MoeProblem& layer, const MoeSteps& steps);

}  // namespace octile
