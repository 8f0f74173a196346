// Prints the cost model's terms, a bar, and the trees' features for each timing in a file of
// samples, for fit.py. Takes the file and the card's peak bytes a microsecond.
#include <cstdio>
#include <cstdlib>

#include "dispatch/correction.hpp"
#include "dispatch/rule_file.hpp"

using namespace octile;

int main(int, char** arguments) {
  const RuleFile file = read_rules(arguments[1]);
  const Device device = {0, file.sm_count, std::atof(arguments[2]), ""};
  for (const Rule& rule : file.rules) {
    if (rule.instance->collective || rule.settings.raster != OCTILE_RASTER_HEURISTIC) continue;
    Problem p = {rule.layout, rule.m, rule.n, rule.k, rule.groups, 1, rule.m};
    if (p.stacks_groups()) p.m *= rule.groups;
    if (p.layout == OCTILE_K_GROUPED) p.k *= rule.groups;
    p.a_block_rows = rule.a_block_rows;
    p.b = rule.b;
    p.out_dtype = OCTILE_BFLOAT16;
    Settings settings = rule.settings;
    settings.sm_count = file.sm_count;
    std::printf("%d,%d,%d,%d,%d,%d,%d %s %g", rule.layout, rule.groups, rule.m, rule.n, rule.k,
                rule.a_block_rows, rule.b.block_rows, rule.instance->name, rule.us);
    for (double term : cost_terms(p, *rule.instance, settings, device)) std::printf(" %.9g", term);
    std::printf(" |");
    const Features features =
        rule.instance->tuned ? features_of(p, *rule.instance, settings, device) : Features{};
    for (double each : features) std::printf(" %.9g", each);
    std::printf("\n");
  }
}
