// The terms in which families describe a launch to the cost model, and the rates that they share.
#pragma once

#include <array>
#include <cmath>

#include "catalog/nominal.hpp"
#include "host/device.hpp"
#include "host/layer_costs.hpp"
#include "problem/gemm.hpp"

namespace octile {

// Each term is in microseconds at nominal rates, so fitted weights stay near those of other
// instances.
enum CostTerm {
  kBottleneck,       // the busiest SM or memory, whichever is slower
  kMeanBottleneck,   // the average SM or memory
  kLaunch,           // constant
  kBusiestSm,        // K blocks on the SM with the most
  kAverageSm,        // K blocks over all SMs, which share L2 and the power budget
  kLongestChain,     // K blocks that one CTA runs one after another
  kFirstBlocks,      // the start of that chain, before the pipeline is full
  kMemory,           // every operand and the output, once
  kActivations,      // a alone
  kOutput,           // the output alone
  kIdleMemory,       // memory's time, times the share of SMs that wait for the busiest
  kTileStores,       // tiles that one CTA stores
  kCrowding,         // CTAs on each SM
  kAnyLate,          // a tile's K blocks, if an equal launch can't start all CTAs beside this one
  kShareLate,        // the chain, times the share of that launch's CTAs that must wait
  kRouting,          // constant, if the problem is grouped
  kSplit,            // constant, under split-K
  kSplitParts,       // CTAs in a split-K cluster, for each wave
  kSplitTraffic,     // partial sums of all CTAs
  kStream,           // constant, under stream-K
  kStreamParts,      // partial sums that an owner reads
  kStreamTraffic,    // partial sums of all CTAs
  kStreamTurns,      // partial sums that a helper writes
  kLoads,            // what the average SM fetches, except for a stationary operand
  kLingeringOutput,  // the output, unless it is evicted from L2 first
  kCostTerms
};

using CostTerms = std::array<double, kCostTerms>;

// Sizes and settings from which regression trees correct an estimate.
constexpr int kFacts = 20;
using Facts = std::array<float, kFacts>;

// A maximum that rounds its corner: neither limit hides the other fully when they are close.
inline double soft_maximum(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

// The same for an SM's work, one CTA's waits and memory's time, with a rounder corner.
inline double combined_us(double busy, double chain, double memory) {
  return std::cbrt(busy * busy * busy + chain * chain * chain + memory * memory * memory);
}

// The number of clusters that run at once, with `slots` CTAs on each SM. A cluster of more than two
// CTAs must fit in one GPC.
inline double clusters_held(int size, int slots, int sms, bool limits_sms, const Device& device) {
  if (size <= 2 || limits_sms) return larger(sms * slots / size, 1);
  if (device.is_slice) {
    // A slice's GPCs are unknown, so it counts as groups of its largest cluster.
    return larger(sms / device.max_cluster * (device.max_cluster * slots / size), 1);
  }
  int held = 0;
  for (const int gpc : kGpcSms) held += gpc * slots / size;
  return larger(std::floor(held * sms / kGpcCardSms), 1.0);
}

// The time that a kernel of an expert layer takes to move `bytes` through memory.
inline double streaming_us(const LayerCosts& costs, double bytes, const Device& device) {
  return bytes / (costs.streamed_share * device.memory_bytes_per_us);
}

// An expert's rows in a layer's GEMM are taken as log-normal. These counts stand for equal parts of
// that distribution.
constexpr int kLikelyRows = 8;

inline std::array<int, kLikelyRows> likely_rows(const Problem& p, int most_rows) {
  constexpr double kQuantiles[kLikelyRows] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
  const double mean = 1.0 * p.m / p.batch, skew = layer_costs(p.b.format).router_skew;
  const double spread = std::sqrt(skew * skew + 0.5 * (1 - 1 / mean) / mean);  // chance adds to it
  std::array<int, kLikelyRows> rows;
  for (int i = 0; i < kLikelyRows; ++i) {
    const double factor = std::exp(spread * (kQuantiles[i] - spread / 2));
    rows[i] = clamp<double>(std::round(mean * factor), 1, most_rows);
  }
  return rows;
}

}  // namespace octile
