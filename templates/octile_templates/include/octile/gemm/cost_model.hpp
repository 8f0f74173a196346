// Predicts a tuned instance's time as a weighted sum of terms: waves, bytes and tensor-core work.
#pragma once

#include <array>

#include "octile/gemm/instance.hpp"
#include "octile/gemm/problem.hpp"
#include "octile/host/device.hpp"

namespace octile {

// Each is in microseconds at nominal rates, so fitted weights stay near those of other instances.
enum CostTerm {
  kBottleneck,     // the busiest SM or memory, whichever is slower
  kLaunch,         // constant
  kBusiestSm,      // K blocks on the SM with the most
  kAverageSm,      // K blocks over all SMs, which share L2 and the power budget
  kLongestChain,   // K blocks that one CTA runs one after another
  kMemory,         // every operand and the output, once
  kOutput,         // the output alone
  kEpilogues,      // tiles that one CTA stores
  kCrowding,       // CTAs past one for each SM, which keep the next kernel from starting early
  kRouting,        // constant, if the problem is grouped
  kSplit,          // constant, under split-K
  kSplitParts,     // CTAs in a split-K cluster, for each wave
  kSplitOverflow,  // K blocks of the split-K clusters that the GPCs can't hold at once
  kStream,         // constant, under stream-K
  kStreamParts,    // partial sums that one CTA reads
  kStreamTraffic,  // partial sums of all CTAs
  kStreamSkew,     // streamed K blocks, where CTAs are out of step and so share less through L2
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
