#include "dispatch/moe_selector.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "dispatch/moe_cost.hpp"
#include "host/error.hpp"
#include "octile/tuned/params.hpp"

namespace octile {
namespace {

// The plain steps come last: they run the most problems, so their refusal is the one to report.
constexpr MoeSteps kGemmSteps[] = {
    {false, true, true}, {false, true, false}, {false, false, true}, {false, false, false}};

// The choice is made for the experts and rows that even routing gives; the launch allows for any.
MoeGemm select_gemm(const Request& options, const Problem& problem, const MoeProblem& layer,
                    const Device& device, double& us) {
  Problem expected = problem;
  expected.batch = larger<int>(std::round(layer.expected_experts()), 1);
  expected.m =
      larger<int>(std::round(layer.expected_rows()), larger(expected.batch, expected.expected_m));
  const Choice choice = select(with_problem(options, expected), device);
  us += choice.estimated_us;
  return {with_problem(options, problem).problem, choice.instance, choice.settings};
}

MoeChoice plan_steps(const MoeRequest& r, const MoeSteps& steps, const Device& device) {
  const MoeProblem& p = r.problem;
  const direct::Instance* direct =
      steps.direct ? &direct::instances()[larger(r.direct - 1, 0)] : nullptr;
  if (const char* obstacle = steps_obstacle(r, steps)) {
    const char* name = direct             ? direct->name
                       : r.gate_up.kernel ? gemm_instances()[r.gate_up.kernel - 1].name
                                          : "";
    fail(OCTILE_UNSUPPORTED, "options.kernel ", name, " can't run this: ", obstacle,
         "; change the options or leave the choice to the dispatcher");
  }
  MoeChoice choice;
  choice.launches.direct = direct;
  choice.launches.sm_count = r.gate_up.sm_count;
  choice.workspace_bytes = lay_out_workspace(p, steps).bytes;
  choice.estimated_us = estimate_steps_us(p, steps, device);
  if (direct) return choice;
  choice.launches.gate_up = select_gemm(r.gate_up, gate_up_problem(p, steps.gated, steps.gathers),
                                        p, device, choice.estimated_us);
  choice.launches.down = select_gemm(r.down, down_problem(p), p, device, choice.estimated_us);
  return choice;
}

MoeChoice plan_forced(const MoeRequest& r, const Device& device) {
  const tuned::Variant* variant = r.direct ? nullptr : gemm_instances()[r.gate_up.kernel - 1].tuned;
  MoeChoice choice =
      plan_steps(r, {r.direct > 0, variant && variant->gated, variant && variant->gathers}, device);
  choice.basis = Basis::kForced;
  return choice;
}

// A rule is followed as if the caller had named its instances, unless the options rule them out.
std::optional<MoeChoice> follow(const Match<LayerRule>& match, MoeRequest r, const Device& device) {
  const LayerRule& rule = *match.rule;
  const auto force = [](Request& gemm, const GemmInstance* instance, int splits) {
    gemm.kernel = instance - gemm_instances().data() + 1;
    gemm.splits = gemm.schedule == OCTILE_DATA_PARALLEL ? 1 : splits;
    gemm.schedule = gemm.splits > 1 ? OCTILE_SPLIT_K : OCTILE_DATA_PARALLEL;
  };
  if (rule.direct) {
    r.direct = rule.direct - direct::instances().data() + 1;
  } else {
    force(r.gate_up, rule.gate_up, rule.gate_up_splits);
    force(r.down, rule.down, rule.down_splits);
  }
  try {
    MoeChoice choice = plan_forced(r, device);
    choice.estimated_us = rule.us;
    choice.basis = Basis::kRule;
    choice.match = match;
    return choice;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

MoeChoice select_moe(const MoeRequest& r, const Device& device) {
  const MoeProblem& p = r.problem;
  if (p.is_empty() || p.gives_zeros()) return {};
  if (r.direct || r.gate_up.kernel) return plan_forced(r, device);
  if (!r.steers_gemms() && !r.gate_up.problem.limits_sms) {
    const Match<LayerRule> match = find_layer_rule(p, device);
    if (const auto choice = match.rule ? follow(match, r, device) : std::nullopt) return *choice;
  }
  std::vector<MoeChoice> choices;
  std::optional<Error> refusal;
  const auto consider = [&](const MoeSteps& steps) {
    if (steps_obstacle(r, steps)) return;
    try {
      choices.push_back(plan_steps(r, steps, device));
    } catch (const Error& error) {
      refusal = error;
    }
  };
  if (!direct::instances().empty()) consider({true, false, false});
  for (const MoeSteps& steps : kGemmSteps) consider(steps);
  if (choices.empty()) throw *refusal;
  const auto rank = [allowance = workspace_allowance(p)](const MoeChoice& choice) {
    return std::pair(choice.workspace_bytes > allowance, choice.estimated_us);
  };
  return *std::min_element(
      choices.begin(), choices.end(),
      [&](const MoeChoice& a, const MoeChoice& b) { return rank(a) < rank(b); });
}

}  // namespace octile
