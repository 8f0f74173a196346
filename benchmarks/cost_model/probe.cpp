// Lets the fit run the library's own cost code on samples. probe.py compiles it against
// liboctile.a, and defines LAYER_CONSTANTS as a CONSTANT(name) for each member of LayerCosts.
#include <algorithm>
#include <string_view>

#include "dispatch/cost_model.hpp"
#include "dispatch/moe.hpp"
#include "dispatch/rule_file.hpp"
#include "host/error.hpp"
#include "host/layer_costs.hpp"

using namespace octile;

namespace {

struct Samples {
  RuleFile file;
  Device device;
  bool has_zero_points;
};

Request forcing(const GemmInstance* instance, int splits, const Device& device) {
  octile_options options = {};
  if (instance) options.kernel = instance->name, options.splits = splits;
  options.cast_input = instance && instance->casts() ? OCTILE_ON : OCTILE_AUTO;
  return check_options(options, device);
}

// A 4-bit weight as the tuner packs it. Its scales are bfloat16 if the format has a choice.
WeightForm packed(const WeightForm& form, int k, const Samples& samples) {
  const FormatRecord& record = form.record();
  const auto group = std::find_if(record.groups, std::end(record.groups) - 1,
                                  [&](int each) { return each && k % each == 0; });
  octile_operand weight = {};
  weight.dtype = record.dtype;
  WeightForm result =
      weight_form(weight, {__builtin_ctz(record.scale_types & ~1u), *group, 1}, 1, k);
  result.has_zero_points = samples.has_zero_points;
  return result;
}

}  // namespace

// The results of a sample go to the row with its line's number. The rows of samples that this
// library can't run are left as they are.
extern "C" {

extern const int term_count = kCostTerms, feature_count = std::tuple_size_v<Features>;

Samples* open_samples(const char* text, double memory_bytes_per_us, int has_zero_points) {
  const RuleFile file = parse_rules(text, "samples");
  return new Samples{file, {0, file.sm_count, memory_bytes_per_us, ""}, has_zero_points != 0};
}

void close_samples(Samples* samples) { delete samples; }

// Features stay unwritten for an instance that the trees don't correct.
void gemm_terms(const Samples* samples, CostTerms* terms, Features* features) {
  for (const Rule& rule : samples->file.rules) {
    Problem p = {rule.layout, rule.m, rule.n, rule.k, rule.groups, 1, rule.m};
    if (p.stacks_groups()) p.m *= rule.groups;
    if (p.layout == OCTILE_K_GROUPED) p.k *= rule.groups;
    p.a_block_rows = rule.a_block_rows;
    p.b = rule.b;
    p.out_dtype = OCTILE_BFLOAT16;
    Settings settings = rule.settings;
    settings.sm_count = samples->device.sm_count;
    const GemmFamily& family = *rule.instance->family;
    if (!family.is_modelled(with_problem(forcing(rule.instance, 0, samples->device), p))) continue;
    terms[rule.line] = family.cost_terms(p, *rule.instance, settings, samples->device);
    if (const auto facts = family.facts(p, *rule.instance, settings))
      features[rule.line] = features_of(terms[rule.line], *facts);
  }
}

// The estimates that depend on the constants of LayerCosts.
void layer_estimates(const Samples* samples, double* us) {
  for (const Rule& rule : samples->file.rules) {
    Problem p = {
        OCTILE_DENSE, rule.m, rule.n, rule.k, 1, 1, rule.m, 1, packed(rule.b, rule.k, *samples)};
    Settings settings = rule.settings;
    settings.sm_count = samples->device.sm_count;
    us[rule.line] = estimate_us(p, *rule.instance, settings, samples->device);
  }
  for (const LayerRule& rule : samples->file.layer_rules) {
    MoeRequest r = {};
    MoeProblem& p = r.problem;
    p.tokens = smaller(rule.tokens, OCTILE_MOE_CHUNK_TOKENS);
    p.top_k = rule.top_k, p.experts = p.all_experts = rule.experts;
    p.hidden = rule.hidden, p.inner = rule.inner;
    p.x_dtype = OCTILE_BFLOAT16;
    p.gate_up = p.down = rule.b;
    if (rule.whole ? rule.whole->takes_uncast : rule.gate_up->takes_uncast) {
      p.path = kUncastInput;
      p.gate_up = packed(rule.b, rule.hidden, *samples),
      p.down = packed(rule.b, rule.inner, *samples);
    }
    p.narrow_x = p.narrow_weights = true;
    guarded([&] {
      r.gate_up = forcing(rule.gate_up, rule.gate_up_splits, samples->device);
      r.down = forcing(rule.down, rule.down_splits, samples->device);
      r.layer_kernel = rule.whole;
      us[rule.line] = select_moe(r, samples->device).estimated_us;
    });
  }
}

void set_layer_constant(int format, const char* name, double value) {
#define CONSTANT(member) \
  if (std::string_view(#member) == name) layer_costs(format).member = value;
  LAYER_CONSTANTS
}
}
