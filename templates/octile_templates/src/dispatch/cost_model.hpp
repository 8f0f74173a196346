// Predicts a tuned or gemv instance's time as a weighted sum of terms: waves, bytes and products.
#pragma once

#include <array>

#include "families/gemm.hpp"
#include "host/device.hpp"
#include "problem/gemm.hpp"

namespace octile {

// Each is in microseconds at nominal rates, so fitted weights stay near those of other instances.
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
  kIdleMemory,       // memory's time, by the share of SMs that wait for the busiest
  kEpilogues,        // tiles that one CTA stores
  kCrowding,         // CTAs on each SM
  kAnyLate,          // a tile's K blocks, if a like kernel can't start whole beside this one
  kShareLate,        // the chain, by the share of that kernel's CTAs that can't
  kRouting,          // constant, if the problem is grouped
  kSplit,            // constant, under split-K
  kSplitParts,       // CTAs in a split-K cluster, for each wave
  kSplitTraffic,     // partial sums of all CTAs
  kStream,           // constant, under stream-K
  kStreamParts,      // partial sums that an owner reads
  kStreamTraffic,    // partial sums of all CTAs
  kStreamTurns,      // partial sums that a helper writes
  kLoads,            // what the average SM fetches, but for an operand that it keeps
  kLingeringOutput,  // the output, unless it makes way in L2
  kCostTerms
};

using CostTerms = std::array<double, kCostTerms>;

CostTerms cost_terms(const Problem& problem, const GemmInstance& instance, const Settings& settings,
                     const Device& device);

// The weights of each instance in gemm_instances(), which the generator renders.
const std::vector<CostTerms>& cost_weights();

double estimate_us(const Problem& problem, const GemmInstance& instance, const Settings& settings,
                   const Device& device);

}  // namespace octile
