// The terms in which families describe a launch to the cost model, and the rates that they share.
#pragma once

#include <array>
#include <cmath>

#include "catalog/nominal.hpp"
#include "host/device.hpp"
#include "host/layer_costs.hpp"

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

// The time that a kernel of an expert layer takes to move `bytes` through memory.
inline double streaming_us(const LayerCosts& costs, double bytes, const Device& device) {
  return bytes / (costs.streamed_share * device.memory_bytes_per_us);
}

}  // namespace octile
