#include "dispatch/moe_selector.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "dispatch/moe_cost.hpp"
#include "host/error.hpp"
#include "octile/gemm/tuned/params.hpp"

namespace octile {
namespace {

// The plain steps come last: they run the most problems, so their refusal is the one to report.
constexpr MoeSteps kGemmSteps[] = {
    {false, true, true}, {false, true, false}, {false, false, true}, {false, false, false}};

// The choices are those for the experts and rows that even routing gives.
std::vector<Choice> estimated_choices(const Request& options, Problem problem,
                                      const MoeProblem& layer, const char* option,
                                      const Device& device) {
  problem.batch = larger<int>(std::round(layer.expected_experts()), 1);
  problem.m = larger<int>(std::round(layer.expected_rows()), problem.batch);
  std::vector<Choice> choices = legal_choices(with_problem(options, problem), option);
  for (Choice& choice : choices) {
    choice.estimated_us =
        estimate_layer_gemm_us(layer, problem, *choice.instance, choice.settings, device);
  }
  return choices;
}

// The two are chosen together, since sharing a kernel saves time. Returns their estimate.
double choose_gemms(const MoeRequest& r, const MoeSteps& steps, const Device& device,
                    MoeLaunches& launches) {
  const Problem gate_up = gate_up_problem(r.problem, steps.gated, steps.gathers),
                down = down_problem(r.problem);
  const auto firsts = estimated_choices(r.gate_up, gate_up, r.problem, "options.kernel", device);
  const auto seconds = estimated_choices(r.down, down, r.problem, "down_kernel", device);
  double shortest = INFINITY;
  for (const Choice& first : firsts) {
    for (const Choice& second : seconds) {
      const double us = first.estimated_us + second.estimated_us +
                        switching_us(*first.instance, *second.instance);
      if (us >= shortest) continue;
      shortest = us;
      launches.gate_up = {with_problem(r.gate_up, gate_up).problem, first.instance, first.settings};
      launches.down = {with_problem(r.down, down).problem, second.instance, second.settings};
    }
  }
  return shortest;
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
  choice.launches.limits_sms = r.gate_up.problem.limits_sms;
  choice.workspace_bytes = lay_out_workspace(p, steps).bytes;
  choice.estimated_us = estimate_steps_us(p, steps, device);
  if (!direct) choice.estimated_us += choose_gemms(r, steps, device, choice.launches);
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
