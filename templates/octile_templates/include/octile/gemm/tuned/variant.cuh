// Turns the generator's constants into an instance, and checks them against the kernel's own.
#pragma once

#include "octile/gemm/tuned/kernel.cuh"
#include "octile/gemm/tuned/lean/kernel.cuh"
#include "octile/gemm/tuned/store/staging.cuh"

namespace octile::tuned {

template <class C>
constexpr int shared_bytes(const Memory& memory) {
  return shared_layout(memory, C::kScaleBytes, C::kStageBytes).bytes;
}

// `Budget` divides the shared memory of one CTA, without and with split-K.
template <class Spec, class Budget>
Variant make_variant() {
  using C = Config<Spec>;
  constexpr Memory kWhole = {Budget::kStages, Budget::kStagingBytes};
  constexpr Memory kSplit = {Budget::kSplitStages, Budget::kSplitStagingBytes};
  constexpr int kMostBytes = kSmSharedBytes / Budget::kCtasPerSm - kReservedBytes;
  static_assert(Budget::kCtasPerSm <= C::kCtasPerSm, "the kernel's registers allow fewer CTAs");
  static_assert(kWhole.stages >= 2 && kWhole.stages <= kMaxStages);
  static_assert(shared_bytes<C>(kWhole) == Budget::kSharedBytes,
                "the generator and memory.hpp disagree on the layout");
  static_assert(Budget::kSharedBytes <= kMostBytes);
  static_assert(C::kSwapped || C::kActivates ||
                    kWhole.staging_bytes >= C::kMathWarps * DeferredTile<C>::kSlots * C::kSlotBytes,
                "staging must hold a whole tile of 16-bit output");
  if constexpr (kSplit.stages > 0) {
    static_assert(C::kCanSplit && kSplit.stages <= kMaxStages);
    static_assert(shared_bytes<C>(kSplit) == Budget::kSplitSharedBytes,
                  "the generator and memory.hpp disagree on the layout");
    static_assert(Budget::kSplitSharedBytes <= kMostBytes);
    // Each CTA's share of the 16 x 8 blocks is rounded up, by less than one block.
    static_assert(kSplit.staging_bytes >= 4 * (C::kRows * C::kColumns + 128 * (kMaxSplits - 1)),
                  "staging must hold a whole tile of float32 partial sums");
  }
  const void* lean_kernel = nullptr;
  if constexpr (C::kHasLean) lean_kernel = reinterpret_cast<const void*>(&lean::gemm_kernel<C>);
  return {reinterpret_cast<const void*>(&gemm_kernel<C>),
          lean_kernel,
          C::kSwapped,
          C::kMathWarps,
          C::kStoreRowBytes,
          C::kScaleBytes,
          C::kStageBytes,
          C::kThreads,
          Budget::kCtasPerSm,
          kWhole,
          kSplit};
}

}  // namespace octile::tuned
