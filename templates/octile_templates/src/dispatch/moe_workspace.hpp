// Where one chunk of an expert layer keeps its intermediates.
#pragma once

#include "problem/moe.hpp"

namespace octile {

// Offsets in bytes. Buffers that are never live at once share their memory.
struct MoeWorkspace {
  int64_t rows, row_tokens, row_experts, ends, group_experts, tile_counters;
  int64_t x, x_scales;  // the cast input: a row for each choice, or each token if it is gathered
  int64_t gate_up;      // the first GEMM's bfloat16 result, unless its epilogue activates it
  int64_t h, h_scales;  // the cast activation
  int64_t y;            // the second GEMM's result
  int64_t bytes;
  int scale_pitch;  // of column-major scales
};

MoeWorkspace lay_out_workspace(const MoeProblem& problem, const MoeSteps& steps);

// What a plan may take where there is a choice: 1.1 times y, plus the FP8 operands.
int64_t workspace_allowance(const MoeProblem& problem);

}  // namespace octile
