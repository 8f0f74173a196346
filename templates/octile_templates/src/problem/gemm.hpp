// A checked GEMM call, reduced to what dispatch depends on.
#pragma once

#include <octile.h>

#include "problem/format.hpp"

namespace octile {

// Holds no padding, so equal problems have equal bytes.
struct Problem {
  int32_t layout;
  int32_t m, n, k, batch;
  int32_t alignment, expected_m;
  int32_t a_block_rows;
  WeightForm b;
  int32_t a_scale_order, b_scale_order;
  int32_t a_dtype, out_dtype;
  int32_t out_aligned, accumulate, has_bias;
  int32_t limits_sms;  // options.sm_limit is below the card's SMs
  int32_t epilogue;    // an index into kEpilogues
  int32_t gathers;     // the rows of a are loaded through a list

  bool is_uncast() const { return is_16_bit(a_dtype); }
  bool is_empty() const { return m == 0 || n == 0 || batch == 0; }
  bool stacks_groups() const { return layout == OCTILE_OFFSETS || layout == OCTILE_INDICES; }
  bool groups_rows() const { return stacks_groups() || layout == OCTILE_MASKED; }
  int a_matrices() const { return stacks_groups() || layout == OCTILE_K_GROUPED ? 1 : batch; }
  int b_matrices() const { return layout == OCTILE_K_GROUPED ? 1 : batch; }
  int out_matrices() const { return stacks_groups() ? 1 : batch; }
  int matrices_with_rows() const { return stacks_groups() ? smaller(batch, m) : batch; }
  // The rows of one matrix, or those that one group is expected to have.
  int rows_per_matrix() const { return groups_rows() ? expected_m : m; }
  int depth_per_matrix() const { return layout == OCTILE_K_GROUPED ? k / larger(batch, 1) : k; }
  // What the epilogue writes for each of the m x n products.
  double output_bytes_per_element() const {
    const EpilogueRecord& record = kEpilogues[epilogue];
    return (record.activates ? 1.0 : element_bytes(out_dtype)) / record.parts;
  }
};

// Throws on arguments that break the interface's rules. Only planning accepts NULL pointers. An
// `a` of 16 bits is a linear layer's input, which its caller has checked.
Problem check_problem(const octile_gemm_args& args, bool planning);

// A bound on the tiles of this size, whatever the routing.
int64_t most_tiles(const Problem& problem, int tile_m, int tile_n);

}  // namespace octile
