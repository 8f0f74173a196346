// Sums each token's rows, weighted, in the order of its slots.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/warp.cuh"
#include "octile/moe/route/params.hpp"

namespace octile::route {

constexpr int kDropped = 1 << 30;  // a row that no matrix has

// Drops a line from L2 without writing it back. Until it is written again, each read of it may give
// any value, old contents included. So no kernel may read scratch memory before writing it.
OCTILE_DEVICE void discard_line(const char* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// A lane's share of its warp's columns. In whole runs they are neighbours. Otherwise each is
// accessed by itself, so the lanes take the columns in turn, which keeps a warp's accesses
// contiguous.
struct Columns {
  uint64_t first;
  int step, count;

  OCTILE_DEVICE Columns(const CombineParams& p, uint32_t slab)
      : first(uint64_t{slab} * 32 * kCombineRun + lane_index() * (p.whole_runs ? kCombineRun : 1)),
        step(p.whole_runs ? 1 : 32) {
    const int left = clamp<int64_t>(p.cols - int64_t(first), 0, step * kCombineRun);
    count = p.whole_runs ? left : ceil_div(left, 32);
  }

  // `row_stride` counts bytes.
  template <class T>
  OCTILE_DEVICE cast::Cursor in(const void* matrix, int64_t row_stride) const {
    char* const data = static_cast<char*>(const_cast<void*>(matrix)) + first * sizeof(T);
    return {{data, row_stride, step * int{sizeof(T)}}, {}};
  }

  OCTILE_DEVICE cast::Inside<kCombineRun> of_rows(int64_t rows) const { return {{}, rows, count}; }
};

struct Slot {
  int row = kDropped;
  float weight = 0;
};

// This may run before the wait, so the rows bypass L1, which could hold those of an earlier call.
OCTILE_DEVICE Slot read_slot(const CombineParams& p, uint32_t token, int slot) {
  if (slot >= p.top_k) return {};
  const int64_t choice = int64_t{token} * p.top_k + slot;
  const int64_t row = p.wide_rows ? __ldcg(static_cast<const int64_t*>(p.rows) + choice)
                                  : __ldcg(static_cast<const int32_t*>(p.rows) + choice);
  const float weight = p.weights.data ? value_at(p.weights, choice) : 1;
  return static_cast<uint64_t>(row) < p.y_rows ? Slot{int(row), weight} : Slot{};
}

// Lane i holds the weight of run i.
template <class T, int kCount>
OCTILE_DEVICE void add_weighted(const cast::Run<T, kCombineRun> (&runs)[kCount], float own_weight,
                                float (&sums)[kCombineRun]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float weight = __shfl_sync(kAllLanes, own_weight, i);
    float values[kCombineRun];
    cast::unpack(runs[i], values);
#pragma unroll
    for (int j = 0; j < kCombineRun; ++j)
      sums[j] = __fadd_rn(sums[j], __fmul_rn(values[j], weight));
  }
}

template <class T, bool kWhole>
OCTILE_DEVICE void add_rows(const CombineParams& p, uint32_t token, const Columns& columns,
                            float (&sums)[kCombineRun]) {
  constexpr int kInFlight = kWhole ? 16 / sizeof(T) : 2;
  const cast::Cursor y = columns.in<T>(p.y, p.y_row_stride);
  const auto inside = columns.of_rows(p.y_rows);
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kInFlight) {
    const Slot own = read_slot(p, token, first + lane_index() % kInFlight);
    wait_for_previous_kernel();
    cast::Run<T, kCombineRun> runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = __shfl_sync(kAllLanes, own.row, i);
      if constexpr (kWhole && sizeof(T) == 2) {
        const uint4 words = inside.has(row) ? load_once(y.at(row), kEvictFirst) : uint4{};
        runs[i] = {words.x, words.y, words.z, words.w};
      } else {
        runs[i] = cast::load_run<T, kWhole>(y, inside, row);
      }
    }
    add_weighted(runs, own.weight, sums);
    if (kWhole && kInFlight == 8 && p.discards) {
      // Eight lanes read a line of each of eight rows, so each lane drops one line.
      __syncwarp();
      if (inside.has(own.row)) discard_line(y.at(own.row) - lane_index() % 8 * 16);
    }
  }
}

// Only the expert layer has biases, and its routing is ready, so this runs before the wait.
template <class T>
OCTILE_DEVICE void add_biases(const CombineParams& p, uint32_t token, const Columns& columns,
                              float (&sums)[kCombineRun]) {
  constexpr int kInFlight = 8 / sizeof(T);
  const cast::Cursor bias = columns.in<T>(p.bias.data, int64_t{p.cols} * int{sizeof(T)});
  const auto inside = columns.of_rows(kDropped);
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kInFlight) {
    Slot own = read_slot(p, token, first + lane_index() % kInFlight);
    if (own.row != kDropped) own.row = __ldcg(p.row_experts + own.row);
    cast::Run<T, kCombineRun> runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      runs[i] = cast::load_run<T, false>(bias, inside, __shfl_sync(kAllLanes, own.row, i));
    add_weighted(runs, own.weight, sums);
  }
}

template <class T>
__global__ void __launch_bounds__(kCombineThreads, 4)
    combine_kernel(const __grid_constant__ CombineParams p) {
  if (!p.routing_is_ready || p.top_k == 0) wait_for_previous_kernel();
  uint32_t token = blockIdx.x * (kCombineThreads / 32) + threadIdx.x / 32;
  if (token >= p.warps) return;
  const Columns columns(p, p.slabs.take(token));
  float sums[kCombineRun] = {};
  if (p.bias.data) {
    with_type(p.bias.dtype,
              [&](auto type) { add_biases<decltype(type)>(p, token, columns, sums); });
  }
  if (p.whole_runs) {
    add_rows<T, true>(p, token, columns, sums);
  } else {
    add_rows<T, false>(p, token, columns, sums);
  }
  release_next_kernel();
  with_type(p.out.dtype, [&](auto type) {
    using Out = decltype(type);
    const cast::Cursor out =
        columns.in<Out>(static_cast<Out*>(p.out.data) + token * p.out.row_stride, 0);
    const auto inside = columns.of_rows(1);
    if (p.out.accumulate) {
      float held[kCombineRun];
      cast::unpack(cast::load_run<Out, false>(out, inside, 0), held);
#pragma unroll
      for (int j = 0; j < kCombineRun; ++j) sums[j] += held[j];
    }
    cast::store_run<false>(out, inside, 0, cast::pack<Out>(sums));
  });
}

}  // namespace octile::route
