// The cost terms of a tuned instance: its waves, bytes and products.
#include <cmath>

#include "families/tuned/tuned.hpp"

namespace octile::tuned {
namespace {

// Mean tile count and time per K block, for one matrix or group.
struct Rows {
  double tiles = 0;     // along M, where a cluster's tiles count as one
  double block_us = 0;  // of one CTA, for a K block of an average tile
  double slowest_block_us = 0;
};

double block_us(const GemmInstance& instance, int rows) {
  const int active = variant_of(instance).swapped ? instance.tile_m : round_up(rows, 64);
  // A warpgroup that works alone leaves the tensor cores idle while it scales.
  const int timed = active + (instance.tile_m > 64 && active == 64 ? kLoneWarpgroupRows : 0);
  const double unpack =
      kFormats[instance.format].decodes ? kDecodeCyclesPerRow * instance.tile_n : 0;
  const double multiply = timed * instance.tile_n * kBlockK / kProductsPerCycle + unpack;
  const double load = (rows + instance.tile_n) * kBlockK / kBytesPerCycle;
  return larger(larger(multiply, load), kShortestBlockCycles) / kCyclesPerUs;
}

Rows measure_rows(const Problem& p, const GemmInstance& instance) {
  // Real groups scatter around expected_m, so a tile that fits it exactly often overflows.
  const int samples = p.groups_rows() ? 7 : 1;
  const int height = instance.tile_m * instance.cluster_m;
  Rows mean;
  for (int i = 0; i < samples; ++i) {
    const double factor = 1 + 0.6 * (i - samples / 2) / samples;
    const int rows = clamp<double>(std::round(p.rows_per_matrix() * factor), 1, p.m);
    const int tiles = ceil_div(rows, height);
    const double last = block_us(instance, smaller(rows - (tiles - 1) * height, instance.tile_m));
    const double full = tiles > 1 ? block_us(instance, instance.tile_m) : last;
    mean.tiles += tiles;
    mean.block_us += (tiles - 1) * full + last;
    mean.slowest_block_us = larger(mean.slowest_block_us, full);
  }
  mean.block_us /= mean.tiles;
  mean.tiles /= samples;
  return mean;
}

// The rows of both operands that a tile loads, averaged over a CTA's `turns` tiles.
double loaded_rows(const Schedule& s, double m, double turns) {
  double a = smaller<double>(m, s.tile_m) / s.cluster_n, b = s.tile_n / s.cluster_m;
  if (s.stationary_stages > 0) {
    const double uses = clamp<double>(s.along_m ? s.tiles_m : s.tiles_n, 1, larger(turns, 1.0));
    (s.along_m ? b : a) /= uses;
  }
  return a + b;
}

// Samples follow a plain kernel, but a linear's GEMM starts early behind its cast. There, a swapped
// tile that doesn't fit the rows falls behind the other choices.
double misfit_slowdown(const Problem& p, const GemmInstance& instance) {
  constexpr int kFewestRows = 8;  // of a swapped tile
  if (p.layout != OCTILE_DENSE || !variant_of(instance).swapped || p.b.record().decodes) return 1;
  if (p.m > instance.tile_m)
    return 1.0 * p.n * p.k > kShortSwappedFromBytes ? kShortSwappedSlowdown : 1;
  return 2 * larger(p.m, kFewestRows) <= instance.tile_m ? kLooseSwappedSlowdown : 1;
}

template <class... Values>
std::array<float, sizeof...(Values)> floats(Values... values) {
  return {static_cast<float>(values)...};
}

}  // namespace

CostTerms Family::cost_terms(const Problem& p, const GemmInstance& instance,
                             const Settings& settings, const Device& device) const {
  const Schedule s = make_schedule(p, instance, settings);
  const Rows rows = measure_rows(p, instance);
  const double sms = settings.sm_count;
  const int matrices = p.matrices_with_rows();
  const int ctas_per_sm = p.limits_sms ? 1 : variant_of(instance).ctas_per_sm;
  const int size = cluster_size(s);
  const double tiles = std::ceil(matrices * rows.tiles) * s.tiles_n;
  const double whole_tiles = tiles - s.streamed_tiles;
  const double depth = ceil_div(ceil_div(p.depth_per_matrix(), kBlockK), s.cluster_k);
  const int streaming = s.helpers + s.streamed_tiles;
  const int helper_turns = s.helpers ? ceil_div(partial_tiles(s), s.helpers) : 0;
  const double share = s.helpers ? larger(owner_blocks(s), helper_turns * s.part_blocks) : 0;

  const auto held = [&](int slots) {
    return clusters_held(size, slots, sms, p.limits_sms, device);
  };
  const auto stacked = [&](double clusters) {
    int slots = 0;
    while (slots < ctas_per_sm && clusters > (slots ? held(slots) : 0)) ++slots;
    return slots;
  };
  const double capacity = held(ctas_per_sm);
  const double waves = std::ceil(whole_tiles / capacity);
  const double turns =
      std::floor(whole_tiles / capacity) * ctas_per_sm + stacked(std::fmod(whole_tiles, capacity));
  const double busiest_blocks = turns * depth + share * stacked(streaming);
  // Short tiles even out over many turns, but the first turn lasts as long as its tallest.
  const double busiest = busiest_blocks * rows.block_us +
                         smaller(busiest_blocks, depth) * (rows.slowest_block_us - rows.block_us);
  const double bytes_per_us = kStreamedShare * device.memory_bytes_per_us;
  const double m = p.rows_per_matrix();
  const double output = matrices * m * p.n * p.output_bytes_per_element() / bytes_per_us;
  const double memory =
      matrices * (m + p.n * p.b.bytes_per_element()) * p.depth_per_matrix() / bytes_per_us + output;
  const double tile_us = s.tile_m * s.tile_n * sizeof(float) / kBytesPerCycle / kCyclesPerUs;

  const double average = tiles * size * depth * rows.block_us / sms;
  const double chain = (waves * depth + share) * rows.block_us;
  const double grid =
      s.cluster_k > 1 ? tiles : larger<double>(smaller(whole_tiles, capacity), streaming);
  const double late = clamp(2 - capacity / grid, 0.0, 1.0);

  CostTerms t = {};
  t[kBottleneck] = soft_maximum(busiest, memory);
  t[kMeanBottleneck] = soft_maximum(average, memory);
  t[kLaunch] = 1;
  t[kBusiestSm] = busiest;
  t[kAverageSm] = average;
  t[kLongestChain] = chain;
  t[kFirstBlocks] = smaller(chain, kFirstBlocksUs);
  t[kMemory] = memory;
  t[kActivations] = matrices * m * p.depth_per_matrix() / bytes_per_us;
  t[kOutput] = output;
  t[kIdleMemory] =
      memory * larger(1 - tiles * size * depth / sms / larger(busiest_blocks, 1.0), 0.0);
  t[kTileStores] = (waves + (share > 0)) * tile_us;
  t[kCrowding] = smaller<double>(grid * size / sms, ctas_per_sm);
  t[kAnyLate] = (late > 0) * smaller(chain, depth * rows.block_us);
  t[kShareLate] = late * smaller(chain, kLongestLateUs);
  t[kLoads] = tiles * size * depth * loaded_rows(s, m, turns) * kBlockK / kBytesPerCycle /
              kCyclesPerUs / sms;
  t[kLingeringOutput] = s.run_tiles > 0 ? 0 : output;
  t[kRouting] = p.layout != OCTILE_DENSE;
  if (s.cluster_k > 1) {
    t[kSplit] = 1;
    t[kSplitParts] = waves * size / 8;
    t[kSplitTraffic] = tiles * size / sms * tile_us * smaller(m / s.tile_m, 1.0);
  }
  if (s.streamed_tiles) {
    t[kStream] = 1;
    t[kStreamParts] = s.parts.value * tile_us;
    t[kStreamTraffic] = partial_tiles(s) * size / sms * tile_us;
    t[kStreamTurns] = helper_turns * tile_us;
  }
  const double slowdown = misfit_slowdown(p, instance);
  for (double& term : t) term *= slowdown;
  return t;
}

std::optional<Facts> Family::facts(const Problem& p, const GemmInstance& instance,
                                   const Settings& settings) const {
  if (p.b.record().decodes) return std::nullopt;
  const Schedule s = make_schedule(p, instance, settings);
  const double m = larger(p.rows_per_matrix(), 1), k = p.depth_per_matrix();
  const double down = std::ceil(m / s.tile_m), across = ceil_div(p.n, s.tile_n);
  const double waves = p.matrices_with_rows() * down * across * s.cluster_k / settings.sm_count;
  const Variant& variant = variant_of(instance);
  return floats(m, p.n, k, k / s.cluster_k, p.n & -p.n,  //
                s.tile_m, s.tile_n, s.cluster_m, s.cluster_n, variant.ctas_per_sm,
                variant.scale_bytes, settings.schedule, settings.splits, s.stationary_stages,  //
                down, across, waves, waves / variant.ctas_per_sm, m / (down * s.tile_m),
                p.matrices_with_rows());
}

}  // namespace octile::tuned
