#include "dispatch/rules.hpp"

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <mutex>

#include "host/error.hpp"

namespace octile {
namespace {

using File = std::shared_ptr<const RuleFile>;

struct Registry {
  std::mutex mutex;
  File loaded;
  std::string failure;  // why OCTILE_RULES was unreadable at load, when no call could fail
  std::vector<File> users, defaults;

  Registry() {
    for (const BuiltInRules& each : built_in_rules()) {
      (each.is_default ? defaults : users)
          .push_back(std::make_shared<RuleFile>(parse_rules(each.text, each.origin)));
    }
    const char* path = std::getenv("OCTILE_RULES");
    if (!path || !*path) return;
    try {
      loaded = std::make_shared<RuleFile>(read_rules(path));
    } catch (const Error& error) {
      failure = join("ignoring OCTILE_RULES: ", error.what(), "\n");
    }
  }

  File loaded_file() {
    std::lock_guard lock(mutex);
    return loaded;
  }
};

Registry& registry() {
  static Registry instance;
  return instance;
}

// Reads OCTILE_RULES when the library loads, so that no launch reads a file.
[[maybe_unused]] const Registry& read_at_load = registry();

std::atomic<int> generation = 0;

bool is_for(const RuleFile& file, const Device& device) {
  return file.card == device.name && file.sm_count == device.sm_count;
}

bool serves(const WeightForm& measured, const WeightForm& given) {
  return measured.format == given.format && measured.block_rows == given.rule_block_rows();
}

bool fits(const Rule& rule, const Request& request) {
  const Problem& p = request.problem;
  const int rows = p.rows_per_matrix();
  // The three layouts of row groups make the same tiles.
  const bool groups_rows = rule.layout != OCTILE_DENSE && rule.layout != OCTILE_K_GROUPED;
  if (rule.n != p.n || rule.k != p.depth_per_matrix() || rule.groups != p.batch ||
      (groups_rows ? !p.groups_rows() : rule.layout != p.layout) ||
      rule.a_block_rows != p.a_block_rows || !serves(rule.b, p.b)) {
    return false;
  }
  const int step = smaller(rule.instance->tile_m, 64);
  if (rows > rule.m || rows <= rule.m / 2 || ceil_div(rows, step) != ceil_div(rule.m, step)) {
    return false;
  }
  return (!request.schedule || request.schedule == rule.settings.schedule) &&
         (!request.splits || request.splits == rule.settings.splits) &&
         (!request.batch_invariant || rule.instance->family->traits().is_batch_invariant) &&
         !unsupported_reason(request, *rule.instance) &&
         !unsupported_reason(request, *rule.instance, rule.settings);
}

bool fits(const LayerRule& rule, const MoeProblem& p) {
  // Behind an expert map, this rank's experts see only a share of the tokens.
  const double tokens = p.expected_rows() / p.top_k;
  // Tiles of 64 rows for an expert that is a little busier than the mean.
  const auto tiles = [&](double count) {
    return std::ceil(1.1 * count * p.top_k / p.experts / 64);
  };
  return tiles(tokens) == tiles(rule.tokens) && rule.experts == p.experts &&
         rule.top_k == p.top_k && rule.hidden == p.hidden && rule.inner == p.inner &&
         serves(rule.b, p.gate_up) && serves(rule.b, p.down) && tokens <= rule.tokens &&
         tokens > rule.tokens / 2;
}

// Finds the first file with a rule that fits, and returns its fitting rule of the smallest `size`.
template <class Kind, class Fits>
Match<Kind> search(std::vector<Kind> RuleFile::* rules, int Kind::* size, const Device& device,
                   Fits fits) {
  Registry& all = registry();
  Match<Kind> match;
  const auto consult = [&](const File& file, bool applies) {
    if (!applies || match.rule) return;
    match.file = file;
    for (const Kind& rule : (*file).*rules) {
      if (fits(rule) && (!match.rule || rule.*size < match.rule->*size)) match.rule = &rule;
    }
  };
  if (const File loaded = all.loaded_file()) consult(loaded, is_for(*loaded, device));
  for (const File& file : all.users) consult(file, is_for(*file, device));
  for (const File& file : all.defaults) consult(file, is_for(*file, device));
  for (const File& file : all.defaults) consult(file, file->sm_count == device.sm_count);
  return match;
}

std::string warnings_about(const File& file) {
  if (!file) return "";
  const Device& device = planning_device();
  if (is_for(*file, device)) return file->warnings;
  return join("ignoring ", file->origin, ": it was measured on ", file->card, " with ",
              file->sm_count, " SMs, not on ", device.name, " with ", device.sm_count,
              "; run the tuner on this card\n");
}

}  // namespace

int rules_generation() { return generation.load(); }

Match<Rule> find_rule(const Request& request, const Device& device) {
  if (request.kernel || request.problem.limits_sms) return {};
  return search(&RuleFile::rules, &Rule::m, device,
                [&](const Rule& rule) { return fits(rule, request); });
}

Match<LayerRule> find_layer_rule(const MoeProblem& problem, const Device& device,
                                 const std::function<bool(const LayerRule&)>& allows) {
  const auto find = [&](const MoeProblem& p) {
    return search(&RuleFile::layer_rules, &LayerRule::tokens, device,
                  [&](const LayerRule& rule) { return fits(rule, p) && allows(rule); });
  };
  const Match<LayerRule> match = find(problem);
  if (match.rule || problem.top_k < 2) return match;
  // A shared expert that has joined the routed ones adds an expert and a choice.
  MoeProblem routed = problem;
  --routed.experts, --routed.top_k;
  return find(routed);
}

void load_rules(const char* path) {
  const File file = path ? std::make_shared<RuleFile>(read_rules(path)) : nullptr;
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  all.loaded = file;
  all.failure.clear();
  ++generation;
}

std::string rules_warnings() {
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  std::string text = all.failure + warnings_about(all.loaded);
  for (const File& file : all.users) text += warnings_about(file);
  return text;
}

}  // namespace octile
