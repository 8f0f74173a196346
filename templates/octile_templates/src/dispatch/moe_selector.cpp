// Chooses the kernels for one chunk of an expert layer.
#include <algorithm>
#include <cmath>
#include <optional>

#include "dispatch/moe.hpp"

namespace octile {
namespace {

constexpr int64_t kNegligibleBytes = 1 << 20;

// What a plan on cast tokens may take where there is a choice: 1.1 times y, plus the FP8 operands.
int64_t workspace_allowance(const MoeProblem& p) {
  const int64_t choices = p.choices(), y = choices * p.hidden * sizeof(uint16_t);
  return larger(y + y / 10 + int64_t{p.tokens} * p.hidden + choices * p.inner, kNegligibleBytes);
}

// Why the layer can't take these steps, whatever the instances, or null.
const char* unsupported_reason(const MoeProblem& p, const MoeSteps& steps) {
  if (steps.uncast) return nullptr;
  if (steps.epilogue != kPlainEpilogue && !steps.takes_gate_and_up())
    return "its epilogue is not an expert layer's";
  if (p.ungated && steps.fuses_activation()) return "its epilogue needs a gated activation";
  if (steps.gathers && p.weights_on_input)
    return "a gathered token has one scale for all its rows, so it can't take weights_on_input";
  return steps.gathers && !p.narrow_x ? "x's row strides are too large to gather" : nullptr;
}

// The time of the kernels around the GEMMs, from the bytes that they move.
double estimate_steps_us(const MoeProblem& p, const MoeSteps& steps, const Device& device) {
  const LayerCosts& c = layer_costs(p.gate_up.format);
  const double rows = p.expected_rows(), token_elements = 1.0 * p.tokens * p.hidden;
  const double cast = steps.gathers ? token_elements : c.scatter_slowdown * rows * p.hidden;
  const double permute = steps.uncast || (steps.gathers && p.is_cast())
                             ? 0
                             : token_elements * element_bytes(p.x_dtype) + cast;
  // The activation reads the gate and up in bfloat16, and writes FP8.
  const double activate = steps.fuses_activation() ? 0 : rows * (2.0 * p.gate_up_rows() + p.inner);
  const double combine = 2 * (rows * p.hidden + token_elements);
  return streaming_us(c, permute + activate + combine, device);
}

// A GEMM's legal choices, estimated for the experts and rows that even routing gives.
std::vector<Choice> estimated_choices(const Request& options, Problem problem,
                                      const MoeProblem& layer, const char* option,
                                      const Device& device) {
  problem.batch = larger<int>(std::round(layer.expected_experts()), 1);
  problem.m = larger<int>(std::round(layer.expected_rows()), problem.batch);
  std::vector<Choice> choices = legal_choices(with_problem(options, problem), option);
  for (Choice& choice : choices) {
    choice.estimated_us = choice.instance->family->layer_us(layer, problem, *choice.instance,
                                                            choice.settings, device);
  }
  return choices;
}

// The two GEMMs are chosen together, since sharing a kernel saves time.
MoeChoice plan_steps(const MoeRequest& r, const MoeSteps& steps, const Device& device) {
  const Problem gate_up = gate_up_problem(r.problem, steps), down = down_problem(r.problem, steps);
  const auto firsts = estimated_choices(r.gate_up, gate_up, r.problem, "options.kernel", device);
  const auto seconds = estimated_choices(r.down, down, r.problem, "down_kernel", device);
  MoeLaunches launches = {};
  double shortest = INFINITY;
  for (const Choice& first : firsts) {
    for (const Choice& second : seconds) {
      const double us = first.estimated_us + second.estimated_us +
                        second.instance->family->switching_us(*first.instance, *second.instance);
      if (us >= shortest) continue;
      shortest = us;
      launches.gate_up = {with_problem(r.gate_up, gate_up).problem, first.instance, first.settings};
      launches.down = {with_problem(r.down, down).problem, second.instance, second.settings};
    }
  }
  return {launches, launches.workspace(r.problem).bytes,
          estimate_steps_us(r.problem, steps, device) + shortest};
}

MoeChoice plan_whole(const MoeRequest& r, const LayerInstance& instance, const Device& device) {
  return {{&instance, {}, {}},
          instance.family->workspace_bytes(r.problem),
          instance.family->estimate_us(r.problem, instance, device)};
}

// With `uncast`, the tokens stay in 16 bits, and the forced instance must take them so.
MoeChoice plan_forced(const MoeRequest& r, bool uncast, const Device& device) {
  const auto check_path = [&](const auto& instance) {
    if (instance.takes_uncast != uncast)
      check_forced("options.kernel", instance.name, uncast ? kNeedsCast : kNeedsUncast);
  };
  if (const LayerInstance* whole = r.layer_kernel) {
    check_path(*whole);
    check_forced("options.kernel", whole->name, whole->family->unsupported_reason(r, *whole));
    return plan_whole(r, *whole, device);
  }
  const GemmInstance& instance = *r.gate_up.kernel;
  check_path(instance);
  const MoeSteps steps = uncast ? uncast_steps() : MoeSteps{instance.epilogue, instance.gathers};
  check_forced("options.kernel", instance.name, unsupported_reason(r.problem, steps));
  return plan_steps(r, steps, device);
}

// Whether the rule's instances suit the tokens' path and cast_input.
bool allows(const MoeRequest& r, bool uncast, const LayerRule& rule) {
  if (rule.whole) return rule.whole->takes_uncast == uncast;
  const MoeSteps steps = uncast_steps();
  const auto suits = [&](const GemmInstance& each, const Request& options, const Problem& problem) {
    return each.takes_uncast == uncast &&
           !(uncast && casting_reason(with_problem(options, problem), each));
  };
  return suits(*rule.gate_up, r.gate_up, gate_up_problem(r.problem, steps)) &&
         suits(*rule.down, r.down, down_problem(r.problem, steps));
}

// A rule is followed as if the caller had named its instances, unless the options rule them out.
std::optional<MoeChoice> follow(const Match<LayerRule>& match, MoeRequest r, bool uncast,
                                const Device& device) {
  const LayerRule& rule = *match.rule;
  const auto force = [](Request& gemm, const GemmInstance* instance, int splits) {
    gemm.kernel = instance;
    gemm.splits = gemm.schedule == OCTILE_DATA_PARALLEL ? 1 : splits;
    gemm.schedule = gemm.splits > 1 ? OCTILE_SPLIT_K : OCTILE_DATA_PARALLEL;
  };
  r.layer_kernel = rule.whole;
  if (!rule.whole) {
    force(r.gate_up, rule.gate_up, rule.gate_up_splits);
    force(r.down, rule.down, rule.down_splits);
  }
  try {
    MoeChoice choice = plan_forced(r, uncast, device);
    choice.estimated_us = rule.us;
    choice.basis = Basis::kRule;
    choice.match = match;
    return choice;
  } catch (const Error&) {
    return std::nullopt;
  }
}

MoeChoice select_on_path(const MoeRequest& r, bool uncast, const Device& device) {
  const MoeProblem& p = r.problem;
  if (r.layer_kernel || r.gate_up.kernel) {
    MoeChoice choice = plan_forced(r, uncast, device);
    choice.basis = Basis::kForced;
    return choice;
  }
  // Rules are measured on gated layers.
  if (!r.steers_gemms() && !r.gate_up.problem.limits_sms && !p.ungated) {
    const Match<LayerRule> match =
        find_layer_rule(p, device, [&](const LayerRule& rule) { return allows(r, uncast, rule); });
    if (const auto choice = match.rule ? follow(match, r, uncast, device) : std::nullopt)
      return *choice;
  }
  std::vector<MoeChoice> choices;
  std::optional<Error> refusal;
  for (const LayerInstance& each : layer_instances()) {
    if (each.takes_uncast == uncast && !each.family->unsupported_reason(r, each))
      choices.push_back(plan_whole(r, each, device));
  }
  const auto try_steps = [&](const MoeSteps& steps) {
    try {
      if (!unsupported_reason(p, steps)) choices.push_back(plan_steps(r, steps, device));
    } catch (const Error& error) {
      refusal = error;
    }
  };
  if (uncast) try_steps(uncast_steps());
  // The plain steps come last: they run the most problems, so their refusal is the one to report.
  for (int epilogue = kEpilogueCount - 1; epilogue >= 0 && !uncast; --epilogue) {
    for (const bool gathers : {true, false}) try_steps({epilogue, gathers});
  }
  if (choices.empty()) throw *refusal;
  const auto rank = [&, allowance = workspace_allowance(p)](const MoeChoice& choice) {
    return std::pair(!uncast && choice.workspace_bytes > allowance, choice.estimated_us);
  };
  return *std::min_element(
      choices.begin(), choices.end(),
      [&](const MoeChoice& a, const MoeChoice& b) { return rank(a) < rank(b); });
}

}  // namespace

MoeChoice select_moe(const MoeRequest& r, const Device& device) {
  const MoeProblem& p = r.problem;
  if (p.is_empty() || p.gives_zeros()) return {};
  if (p.path != kUncastIfLegal) return select_on_path(r, p.path == kUncastInput, device);
  if (r.layer_kernel) return select_on_path(r, r.layer_kernel->takes_uncast, device);
  if (const GemmInstance* forced = r.gate_up.kernel ? r.gate_up.kernel : r.down.kernel)
    return select_on_path(r, forced->takes_uncast, device);
  try {
    return select_on_path(r, true, device);
  } catch (const Error&) {
    return select_on_path(r, false, device);
  }
}

}  // namespace octile
