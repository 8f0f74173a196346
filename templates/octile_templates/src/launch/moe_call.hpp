// One chunk of an expert layer, and its arguments in the form that the layer's kernels take.
#pragma once

#include "launch/route.hpp"
#include "problem/checks.hpp"
#include "problem/moe.hpp"

namespace octile {

struct MoeCall {
  const octile_moe_args& args;
  const MoeProblem& problem;
  route::Queue queue;
  bool limits_sms;

  static int blocks_of(int length) { return ceil_div(length, route::kBlock); }
  static Divisor runs_of(int length) {
    return Divisor::of(blocks_of(length) * route::kRunsPerBlock);
  }

  route::Choices choices() const {
    return {args.expert_ids, args.expert_map,   args.ids_dtype == OCTILE_INT64, problem.all_experts,
            problem.experts, problem.choices(), Divisor::of(problem.top_k)};
  }

  // The routing weights, if they belong on this side of the experts.
  Floats weights(bool on_input) const {
    return {on_input == bool(problem.weights_on_input) ? args.weights : nullptr,
            args.weights_dtype};
  }

  route::Input input() const {
    const octile_operand& x = args.x;
    const int64_t row_bytes = problem.tokens > 1 ? x.row_stride * element_bytes(x.dtype) : 0;
    return {static_cast<const char*>(x.data),
            row_bytes,
            x.scale,
            x.scale_row_stride,
            x.scale_k_stride,
            x.dtype,
            problem.hidden,
            runs_of(problem.hidden)};
  }
};

}  // namespace octile
