// Runs the tuned kernel's schedulers for every CTA of random problems, and checks that each valid
// row, tile of columns and K block is computed exactly once. Prints the number of problems.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <utility>

#include "families/tuned/tuned.hpp"
#include "fiber_warp.hpp"
#include "octile/gemm/tuned/schedule/dense.hpp"
#include "octile/gemm/tuned/schedule/grouped.hpp"

using namespace octile;
using namespace octile::tuned;

namespace {

int seed, kept_in_runs, kept_in_turn, drew, split;
std::mt19937 engine;

int draw(int low, int high) { return std::uniform_int_distribution<>(low, high)(engine); }

int pick(std::initializer_list<int> choices) {
  return choices.begin()[draw(0, choices.size() - 1)];
}

#define CHECK(condition) \
  if (!(condition)) std::printf("seed %d, line %d: %s\n", seed, __LINE__, #condition), std::exit(1)

struct Case {
  Problem problem = {};
  std::vector<int32_t> routing;  // with the ids of the listed groups at its end
  int listed = 0;                // groups, if the routing is a list of only some
  Schedule schedule;
  std::vector<std::vector<Work>> work;  // of each CTA
};

void draw_routing(Case& c) {
  Problem& p = c.problem;
  const bool wild = draw(0, 3) == 0;
  if (p.layout == OCTILE_INDICES) {
    p.alignment = pick({16, 32, 64, 128});
    const bool unaligned = draw(0, 1);
    while (static_cast<int>(c.routing.size()) < p.m) {
      const int group = draw(wild ? -2 : 0, p.batch - !wild), rows = draw(1, pick({20, 300}));
      for (int i = 0; i < rows; ++i) c.routing.push_back(wild && !draw(0, 3) ? -1 : group);
      const int multiple = unaligned ? 1 : p.alignment;
      c.routing.resize(round_up(c.routing.size(), multiple) +
                           draw(0, 1) * (unaligned ? draw(1, 150) : p.alignment),
                       -1);
    }
    c.routing.resize(p.m);
    return;
  }
  if (p.layout == OCTILE_OFFSETS) p.alignment = pick({1, 1, 24, 64, 128});
  const int limit = p.layout == OCTILE_K_GROUPED ? p.k : p.m;
  for (int group = 0, end = 0; group < p.batch; ++group) {
    end = round_up(end, p.alignment) + draw(0, 1) * draw(0, 4 * limit / p.batch + 1);
    c.routing.push_back(wild || p.layout == OCTILE_MASKED ? draw(-9, limit + 9) : end);
  }
}

// Keeps the ends of some groups, and pads the list with empty ones as the layer's sort does.
void list_some_groups(Case& c) {
  std::vector<int32_t> ends, ids;
  for (int group = 0; group < c.problem.batch; ++group) {
    if (draw(0, 2)) ends.push_back(c.routing[group]), ids.push_back(group);
  }
  c.listed = draw(larger<int>(ids.size(), 1), c.problem.batch);
  ends.resize(c.listed, ends.empty() ? 0 : ends.back());
  ids.resize(c.listed, 0);
  c.routing = ends;
  c.routing.insert(c.routing.end(), ids.begin(), ids.end());
}

// CTAs run one after another here, so each leaves some of the counter's values to later ones, as if
// they had drawn in between. The last takes all that remain.
int draw_ticket(std::set<int>& drawn, int previous, int later_ctas) {
  int ticket = previous + 1;
  while (drawn.count(ticket) || draw(0, later_ctas) > 0) ++ticket;
  drawn.insert(ticket);
  return ticket;
}

void run_ctas(Case& c) {
  const Schedule& s = c.schedule;
  const int size = s.cluster_m * s.cluster_n * s.cluster_k, ctas = s.clusters * size;
  std::set<int> drawn;
  for (int cta = 0; cta < ctas; ++cta) {
    std::vector<Work>& taken = c.work.emplace_back();
    const Place place = place_of(s, cta / size, cta % size);
    if (s.layout == OCTILE_DENSE) {
      walk_dense(s, place, [&](const Work& work) { taken.push_back(work); });
      continue;
    }
    std::vector<int32_t> stale = c.routing;
    for (int& entry : stale) {
      if (!s.routing_is_ready && cta % 3 && draw(0, 9) == 0) entry = draw(-9, 999);
    }
    size_t draws = 0;
    int ticket = -1;
    FiberWarp warp(c.routing, stale, [&] {
      CHECK(++draws == taken.size());  // a late draw waits for the parity of the last tile's load
      ++drew;
      return ticket = draw_ticket(drawn, ticket, ctas - 1 - cta);
    });
    const auto take = [&](const Work& work) {
      if (warp.lane() == 0) taken.push_back(work);
    };
    warp.run([&] { walk_groups(s, place, warp, take); });
    CHECK(warp.has_waited() != s.routing_is_ready);
  }
}

Case draw_case(int layout) {
  Case c;
  Problem& p = c.problem;
  const bool dense = layout == OCTILE_DENSE;
  p.layout = layout;
  p.batch = dense ? pick({1, 1, 3}) : draw(1, pick({4, 40, 100}));
  p.m = draw(1, p.stacks_groups() ? 3000 : dense ? 900 : 150);
  p.n = draw(1, dense ? 1500 : 300);
  p.k = 16 * draw(0, dense || layout == OCTILE_K_GROUPED ? 120 : pick({8, 70}));
  p.alignment = 1;
  p.expected_m = draw(1, 999);
  p.limits_sms = draw(0, 1);
  if (!dense) draw_routing(c);
  if (layout == OCTILE_OFFSETS && draw(0, 1)) list_some_groups(c);

  Variant variant = {};
  variant.ctas_per_sm = draw(1, 2);
  variant.whole.stages = draw(2, kMaxStages);
  Settings settings = {dense ? draw(1, 3) : OCTILE_DATA_PARALLEL, 1, draw(0, 2), pick({0, 1, 3, 8}),
                       dense ? pick({8, 9, 13, 132}) : draw(4, 5)};
  if (p.groups_rows() && draw(0, 3) == 0) settings.schedule = OCTILE_SPLIT_K;
  if (settings.schedule != OCTILE_DATA_PARALLEL) settings.splits = draw(2, 8);
  settings.sm_count = larger(settings.sm_count, settings.splits);
  const int widest = settings.schedule == OCTILE_SPLIT_K || (c.listed && draw(0, 1)) ? 1 : 2;
  const GemmInstance instance = {"",
                                 nullptr,
                                 &variant,
                                 pick({32, 64, 192, 256}),
                                 pick({64, 112, 128}),
                                 draw(1, widest),
                                 draw(1, widest)};
  Schedule& s = c.schedule = make_schedule(p, instance, settings);
  s.groups = c.routing.data();
  const int size = s.cluster_m * s.cluster_n * s.cluster_k;
  CHECK(!p.limits_sms || s.clusters * size <= settings.sm_count);
  if (c.listed) s.group_ids = s.groups + c.listed, s.segments = c.listed;
  s.routing_is_ready = !dense && draw(0, 1);
  static int32_t counter;  // FiberWarp stands in for it
  if (layout == OCTILE_OFFSETS && size == 1 && draw(0, 2)) s.tile_counter = &counter;
  split += s.cluster_k > 1;
  run_ctas(c);
  return c;
}

// The columns of K that each (batch, row) must get, straight from the interface's words.
std::map<std::pair<int, int>, std::pair<int, int>> expected_rows(const Case& c) {
  const Problem& p = c.problem;
  std::map<std::pair<int, int>, std::pair<int, int>> rows;
  for (int index = 0, previous = 0; index < (c.listed ? c.listed : p.batch); ++index) {
    const int group = c.listed ? c.routing[c.listed + index] : index;
    int begin = 0, end = p.m, k_begin = 0, k_end = p.k;
    if (p.layout == OCTILE_MASKED) end = clamp(c.routing[group], 0, p.m);
    if (p.layout == OCTILE_OFFSETS) {
      begin = round_up(previous, p.alignment);
      previous = end = clamp(c.routing[index], previous, p.m);
    }
    if (p.layout == OCTILE_K_GROUPED) {
      k_begin = previous;
      previous = k_end = clamp(c.routing[group], previous, p.k);
    }
    for (int row = begin; row < end; ++row) {
      if (p.layout != OCTILE_INDICES || c.routing[row] == group) {
        rows[{group, row}] = {k_begin, k_end};
      }
    }
  }
  return rows;
}

void check_coverage(const Case& c) {
  const Problem& p = c.problem;
  const auto rows = expected_rows(c);
  std::map<std::tuple<int, int, int>, std::multimap<int, int>> pieces;
  for (const auto& taken : c.work) {
    for (const Work& w : taken) {
      const Ragged ragged = p.layout == OCTILE_K_GROUPED ? w.ragged : Ragged{};
      const int from = smaller(w.k_begin * kBlockK + ragged.leading(), p.k);
      const int to = smaller(w.k_end * kBlockK - ragged.trailing(), p.k);
      CHECK(ragged.trailing() == 0 || w.k_end - w.k_begin == 1);
      CHECK(!ragged.continues() || ((&w)[1].k_end == w.k_begin && (&w)[1].batch == w.batch));
      CHECK(w.rows >= 0 && w.rows <= c.schedule.tile_m && w.n % c.schedule.tile_n == 0);
      CHECK(w.batch >= 0 && w.batch < p.batch && w.m >= 0 && w.n >= 0);
      CHECK(w.rows > 0 || c.schedule.cluster_m > 1);
      for (int row = w.m; row < w.m + w.rows && w.n < p.n; ++row) {
        if (rows.count({w.batch, row})) {
          pieces[{w.batch, row, w.n}].emplace(from, to);
        } else {
          CHECK(p.layout == OCTILE_INDICES && !is_group(c.schedule, c.routing.at(row)));
        }
      }
    }
  }
  CHECK(pieces.size() == rows.size() * ceil_div(p.n, c.schedule.tile_n));
  for (const auto& [where, ranges] : pieces) {
    auto [reached, end] = rows.at({std::get<0>(where), std::get<1>(where)});
    const int most = c.schedule.streamed_tiles ? INT32_MAX : p.layout == OCTILE_K_GROUPED ? 2 : 1;
    const int count = ranges.size();
    CHECK(c.schedule.cluster_k == 1 ? count <= most : count == c.schedule.cluster_k);
    if (p.layout == OCTILE_K_GROUPED && reached == end) {
      CHECK(count == 1 && ranges.begin()->first == ranges.begin()->second);
      continue;
    }
    for (const auto& [from, to] : ranges) {
      CHECK(from == reached && to >= from);
      reached = to;
    }
    CHECK(reached == end);
  }
}

// CTAs of a cluster move in step, and stream-K's partial sums reach the CTA that waits for them.
void check_cooperation(const Case& c) {
  const Schedule& s = c.schedule;
  const int size = s.cluster_m * s.cluster_n * s.cluster_k;
  std::vector<const Work*> partial(partial_tiles(s) * size);
  for (size_t cta = 0; cta < c.work.size(); ++cta) {
    const auto& leader = c.work[cta / size * size];
    CHECK(c.work[cta].size() == leader.size());
    // A sum that is awaited must be there already, so it comes from a lower CTA.
    bool waited = false;
    for (size_t i = 0; i < leader.size(); ++i) {
      const Work& w = c.work[cta][i];
      const auto slot = [&](int peer) -> auto& {
        return partial.at((w.slot + peer) * size + cta % size);
      };
      CHECK(s.cluster_k > 1 || (w.k_begin == leader[i].k_begin && w.k_end == leader[i].k_end));
      if (w.peers == kWritesPartial) {
        CHECK(!waited && !slot(0) && w.k_begin < w.k_end);
        slot(0) = &w;
        continue;
      }
      int k_end = w.k_end;
      for (int peer = 0; peer < w.peers; ++peer, waited = true) {
        const Work* part = std::exchange(slot(peer), nullptr);
        CHECK(part && part->m == w.m && part->n == w.n && part->batch == w.batch);
        CHECK(part->k_begin == std::exchange(k_end, part->k_end));
      }
      CHECK(s.streamed_tiles == 0 || (w.k_begin == 0 && k_end == s.k_blocks));
    }
  }
  for (const Work* unread : partial) CHECK(!unread);
}

// Where operands are kept, the ring holds K whole, and a CTA's tiles change line as seldom as can
// be.
void check_keeping(const Case& c) {
  const Schedule& s = c.schedule;
  if (s.stationary_stages == 0) return;
  CHECK(s.stationary_stages >= 2 && s.stationary_stages % s.k_blocks == 0 && s.streamed_tiles == 0);
  const size_t line_tiles = s.along_m ? s.tiles_m : s.tiles_n;
  for (const auto& taken : c.work) {
    size_t changes = 0;
    for (size_t i = 1; i < taken.size(); ++i) {
      changes += s.along_m ? taken[i].n != taken[i - 1].n : taken[i].m != taken[i - 1].m;
    }
    CHECK(changes <= (s.run_tiles > 0 ? ceil_div(taken.size(), line_tiles) : 0));
  }
  ++(s.run_tiles > 0 ? kept_in_runs : kept_in_turn);
}

// In each wave of tiles, a cluster's place is one earlier than in the last.
void check_rotation(int clusters) {
  constexpr int kTile = 64, kWaves = 7;
  Case c;
  Problem& p = c.problem;
  p.layout = OCTILE_OFFSETS;
  p.m = kWaves * clusters * kTile, p.n = kTile, p.k = kBlockK;
  p.batch = p.alignment = p.expected_m = 1;
  Variant variant = {};
  variant.ctas_per_sm = 1;
  c.routing = {p.m};
  c.schedule = make_schedule(p, {"", nullptr, &variant, kTile, kTile, 1, 1},
                             {OCTILE_DATA_PARALLEL, 1, OCTILE_ALONG_M, 0, clusters});
  c.schedule.groups = c.routing.data();
  run_ctas(c);
  for (int cluster = 0; cluster < clusters; ++cluster) {
    for (int wave = 0; wave < kWaves; ++wave) {
      const int place = (kWaves * clusters + cluster - wave) % clusters;
      CHECK(c.work.at(cluster).at(wave).m / kTile == wave * clusters + place);
    }
  }
}

void check_divisors() {
  for (int i = 0; i < 2000; ++i) {
    const uint32_t value = draw(1, INT32_MAX >> draw(0, 30));
    const uint32_t multiple = draw(1, INT32_MAX / value) * value;
    for (const uint32_t dividend : {multiple - 1, multiple, uint32_t{INT32_MAX}}) {
      CHECK(Divisor::of(value).divide(dividend) == dividend / value);
    }
  }
}

}  // namespace

int main(int, char** arguments) {
  const int layout = std::atoi(arguments[1]), problems = std::atoi(arguments[2]);
  check_divisors();
  for (int clusters : {1, 2, 5}) check_rotation(clusters);
  for (seed = 0; seed < problems; ++seed) {
    engine.seed(seed);
    const Case c = draw_case(layout);
    check_coverage(c);
    check_cooperation(c);
    check_keeping(c);
  }
  CHECK(layout != OCTILE_DENSE || (kept_in_runs > 0 && kept_in_turn > 0));
  CHECK((layout != OCTILE_OFFSETS || drew > 0) && (layout == OCTILE_K_GROUPED || split > 0));
  std::printf("%d\n", seed);
}
