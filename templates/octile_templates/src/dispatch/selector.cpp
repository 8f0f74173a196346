#include "dispatch/selector.hpp"

#include <algorithm>

#include "dispatch/cost_model.hpp"
#include "host/error.hpp"

namespace octile {
namespace {

constexpr double kUnmodelled = 1e30;
constexpr size_t kShortlist = 32;  // only these estimates are corrected, which takes longer

// The cost model was fitted to dense splits, so groups split only where they plainly leave SMs
// idle.
bool may_gain_by_splitting(const Request& r) {
  const Problem& p = r.problem;
  const double tiles =
      1.0 * p.matrices_with_rows() * ceil_div(p.rows_per_matrix(), 64) * ceil_div(p.n, 64);
  return p.layout == OCTILE_DENSE || (tiles <= r.sm_count && p.k >= kShortestGroupedSplit);
}

// Calls `visit` with each schedule and split count that the request leaves open.
template <class Visit>
void for_each_settings(const Request& r, const GemmInstance& instance, Visit&& visit) {
  const auto offer = [&](int schedule, int splits) {
    visit(instance.family->normalized({schedule, splits, r.raster, r.swizzle, r.sm_count}));
  };
  const auto allows = [&](int schedule) {
    return r.schedule == schedule ||
           (r.schedule == OCTILE_SCHEDULE_AUTO && instance.family->traits().searches_schedules);
  };
  if (r.splits > 0) return offer(r.schedule, r.splits);
  if (r.schedule <= OCTILE_DATA_PARALLEL) offer(OCTILE_DATA_PARALLEL, 1);
  if (allows(OCTILE_SPLIT_K) && (r.schedule == OCTILE_SPLIT_K || may_gain_by_splitting(r))) {
    const int most = smaller(ceil_div(r.problem.k, 128), kPortableCluster);
    if (most < 2 || r.sm_count < 2 || r.max_cluster < 2) offer(OCTILE_SPLIT_K, 1);
    for (int splits = 2; splits <= most; ++splits) offer(OCTILE_SPLIT_K, splits);
  }
  if (allows(OCTILE_STREAM_K)) {
    for (int splits : {2, 3, 4, 6, 8, 16}) offer(OCTILE_STREAM_K, splits);
  }
}

Choice shortest(std::vector<Choice>& choices, const Problem& problem, const Device& device) {
  const auto sooner = [](const Choice& a, const Choice& b) {
    return a.estimated_us < b.estimated_us;
  };
  std::stable_sort(choices.begin(), choices.end(), sooner);
  choices.resize(smaller(choices.size(), kShortlist));
  for (Choice& choice : choices) {
    const GemmInstance& instance = *choice.instance;
    const GemmFamily& family = *instance.family;
    if (problem.is_empty()) continue;
    if (const auto facts = family.facts(problem, instance, choice.settings)) {
      const CostTerms terms = family.cost_terms(problem, instance, choice.settings, device);
      choice.estimated_us *= correction(features_of(terms, *facts));
    }
  }
  return *std::min_element(choices.begin(), choices.end(), sooner);
}

Choice follow(const Match<Rule>& match, const Request& r) {
  Settings settings = match.rule->settings;
  settings.sm_count = r.sm_count;
  if (r.raster || r.swizzle) settings.raster = r.raster, settings.swizzle = r.swizzle;
  const GemmInstance* instance = match.rule->instance;
  return {instance, instance->family->normalized(settings), match.rule->us, Basis::kRule, match};
}

}  // namespace

void check_forced(const char* option, const char* name, const char* reason) {
  require_support(!reason, option, " ", name, " can't run this: ", reason,
                  "; change the options or leave the choice to the dispatcher");
}

std::vector<Choice> legal_choices(const Request& r, const char* option) {
  std::vector<Choice> choices;
  const GemmInstance* nearest = nullptr;  // the closest rejected instance, for the error message
  const char* refusal = nullptr;
  int closeness = -1;
  const auto refuse = [&](const GemmInstance& instance, const char* reason, bool fits) {
    const bool is_akin =
        instance.takes_uncast == r.problem.is_uncast() && instance.format == r.problem.b.format;
    const int own = fits ? 2 : is_akin;
    if (own > closeness) nearest = &instance, refusal = reason, closeness = own;
  };
  for (const GemmInstance& instance : gemm_instances()) {
    if (r.kernel && &instance != r.kernel) continue;
    if (const char* reason = unsupported_reason(r, instance)) {
      refuse(instance, reason, false);
      continue;
    }
    for_each_settings(r, instance, [&](const Settings& settings) {
      if (const char* reason = unsupported_reason(r, instance, settings)) {
        return refuse(instance, reason, true);
      }
      choices.push_back({&instance, settings});
    });
  }
  if (!choices.empty()) return choices;
  if (r.kernel) check_forced(option, r.kernel->name, refusal);
  fail(OCTILE_UNSUPPORTED, "no GEMM instance in this library can run this",
       nearest ? join(" (", nearest->name, ": ", refusal, ")") : "",
       "; change the options or build with fewer filters");
}

int64_t most_cast_bytes(const Request& r, int64_t rows) {
  int64_t bytes = 0;
  for (const GemmInstance& each : gemm_instances()) {
    if (each.casts() && (!r.kernel || r.kernel == &each) && !unsupported_reason(r, each))
      bytes = larger(bytes, each.family->cast_bytes(each, r.problem, rows));
  }
  return bytes;
}

Choice select(const Request& r, const Device& device) {
  if (const Match<Rule> match = find_rule(r, device); match.rule) return follow(match, r);
  std::vector<Choice> choices = legal_choices(r, "options.kernel");
  for (Choice& choice : choices) {
    const GemmInstance& instance = *choice.instance;
    choice.estimated_us = instance.family->is_modelled(r)
                              ? estimate_us(r.problem, instance, choice.settings, device)
                              : kUnmodelled;
  }
  Choice best = shortest(choices, r.problem, device);
  if (!best.instance->family->is_modelled(r)) best.estimated_us = 0, best.basis = Basis::kFallback;
  if (r.kernel) best.basis = Basis::kForced;
  return best;
}

}  // namespace octile
