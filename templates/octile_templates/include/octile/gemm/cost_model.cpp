#include "octile/gemm/cost_model.hpp"

#include <cmath>
#include <numeric>

#include "octile/host/tensor_map.hpp"
#include "octile/tuned/launch.hpp"

namespace octile {
namespace {

constexpr double kCyclesPerUs = 1600;
constexpr double kProductsPerCycle = 4096;  // of one SM's tensor cores
constexpr double kBytesPerCycle = 64;       // into one SM
constexpr double kShortestBlockCycles = 150;
constexpr double kStreamedShare = 0.9;  // of the memory's peak rate
constexpr int kGpcSms = 16;

// What one matrix or group comes to, in the mean.
struct Rows {
  double tiles = 0;     // along M, a cluster's
  double block_us = 0;  // of one CTA, for a K block of an average tile
  double slowest_block_us = 0;
};

double block_us(const GemmInstance& instance, int rows) {
  const int active = instance.tuned->swapped ? instance.tile_m : round_up(rows, 64);
  // A warpgroup that works alone leaves the tensor cores idle while it scales.
  const int timed = active + (instance.tile_m > 64 && active == 64 ? 48 : 0);
  const double multiply = timed * instance.tile_n * tuned::kBlockK / kProductsPerCycle;
  const double load = (rows + instance.tile_n) * tuned::kBlockK / kBytesPerCycle;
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

// A maximum that rounds its corner: neither limit hides the other fully when they are close.
double soft_maximum(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

}  // namespace

CostTerms cost_terms(const Problem& p, const GemmInstance& instance, const Settings& settings,
                     const Device& device) {
  const tuned::Schedule s = tuned::make_schedule(p, instance, settings);
  const Rows rows = measure_rows(p, instance);
  const double sms = settings.sm_count;
  const int resident = p.limits_sms ? 1 : instance.tuned->resident;
  const int size = s.cluster_m * s.cluster_n * s.cluster_k;
  const double tiles = std::ceil(p.batch * rows.tiles) * s.tiles_n;
  const double whole_tiles = tiles - s.streamed_tiles;
  const double depth = ceil_div(ceil_div(p.depth_per_matrix(), tuned::kBlockK), s.cluster_k);
  const double share =
      s.streamed_tiles ? ceil_div(s.streamed_tiles * s.k_blocks, s.streaming_clusters) : 0;

  const double waves = std::ceil(whole_tiles / std::floor(sms * resident / size));
  const double turns = std::ceil(whole_tiles / std::floor(sms / size));
  const double busiest_blocks =
      turns * depth + share * std::ceil(s.streaming_clusters * size / sms);
  // Short tiles even out over many turns, but the first turn lasts as long as its tallest.
  const double busiest = busiest_blocks * rows.block_us +
                         smaller(busiest_blocks, depth) * (rows.slowest_block_us - rows.block_us);
  const double bytes_per_us = kStreamedShare * device.memory_bytes_per_us;
  const double m = p.rows_per_matrix();
  const double output = p.batch * m * p.n * element_bytes(p.out_dtype) / bytes_per_us;
  const double memory = p.batch * (m + p.n) * p.depth_per_matrix() / bytes_per_us + output;
  const double tile_us = s.tile_m * s.tile_n * sizeof(float) / kBytesPerCycle / kCyclesPerUs;

  CostTerms t = {};
  t[kBottleneck] = soft_maximum(busiest, memory);
  t[kLaunch] = 1;
  t[kBusiestSm] = busiest;
  t[kAverageSm] = tiles * size * depth * rows.block_us / sms;
  t[kLongestChain] = (waves * depth + share) * rows.block_us;
  t[kMemory] = memory;
  t[kOutput] = output;
  t[kEpilogues] = (waves + (share > 0)) * tile_us;
  t[kCrowding] =
      smaller<double>(larger<double>(tiles, s.streaming_clusters) * size / sms, resident);
  t[kRouting] = p.layout != OCTILE_DENSE;
  if (s.cluster_k > 1) {
    const double held = std::floor(sms / kGpcSms - 0.5) * (kGpcSms * resident / size);
    t[kSplit] = 1;
    t[kSplitParts] = waves * size / 8;
    t[kSplitOverflow] = (std::ceil(tiles / larger(held, 1.0)) - waves > 0) * depth * rows.block_us;
  }
  if (s.streamed_tiles) {
    const bool in_step = s.streaming_clusters % s.streamed_tiles == 0;
    t[kStream] = 1;
    t[kStreamParts] = (ceil_div(s.streaming_clusters, s.streamed_tiles) - in_step) * tile_us;
    t[kStreamTraffic] = (s.streaming_clusters - in_step * s.streamed_tiles) * size / sms * tile_us;
    t[kStreamSkew] = !in_step * share * rows.block_us;
  }
  return t;
}

double estimate_us(const Problem& p, const GemmInstance& instance, const Settings& settings,
                   const Device& device) {
  if (p.is_empty()) return 0;
  const CostTerms terms = cost_terms(p, instance, settings, device);
  const CostTerms& weights = cost_weights()[&instance - gemm_instances().data()];
  return std::inner_product(terms.begin(), terms.end(), weights.begin(), 0.0);
}

}  // namespace octile
