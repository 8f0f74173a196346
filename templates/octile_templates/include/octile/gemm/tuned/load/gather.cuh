// The loader policy that gathers a's rows, and their scales, from wherever their tokens lie.
// Hopper's TMA can't gather, so threads copy by cp.async, and swizzle as TMA would. That takes a
// warpgroup of its own: a single warp needs longer for a stage than the products do.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/tuned/load/scales.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::tuned {

template <class C>
struct GatherLoader {
  static constexpr int kWarps = 4;
  static constexpr int kArrivals = 32 * kWarps;  // each thread arrives once its copies have landed

  static OCTILE_DEVICE bool has_role(int role) { return role >= kRoles; }

  static OCTILE_DEVICE void run(const Params& p, const Maps&, const Fusion& fusion) {
    StageCursor stage;
    QueueCursor queue;
    wait_for_previous_kernel();
    for (Work work; (work = queue.front()).rows >= 0;) {
      __syncwarp();
      queue.pop(lane_index() == 0);
      load_tile(p, fusion.gather, work, stage);
    }
    await_neighbours(p, stage);
    wait_for_copies();  // a warp must not exit with copies in flight
  }

 private:
  // Eight threads copy a row's 128 bytes, so the warpgroup takes 16 rows at a time.
  static constexpr int kCopies = C::kRows / 16;
  static_assert(C::kRows <= kArrivals, "a thread copies at most one scale");

  static OCTILE_DEVICE void load_tile(const Params& p, const GatheredRows& source, const Work& work,
                                      StageCursor& stage) {
    const int thread = threadIdx.x % kArrivals, first_row = thread / 8, vector = thread % 8;
    const auto token_of = [&](int row) -> uint32_t {
      return row < work.rows ? __ldcg(source.row_tokens + work.m + row) : 0;
    };
    uint32_t offsets[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) offsets[i] = token_of(first_row + 16 * i);
    const char* scale = p.a.scales.data + token_of(thread) * p.a.scales.row_stride +
                        work.k_begin * p.a.scales.k_stride;
#pragma unroll
    for (uint32_t& offset : offsets) offset *= source.row_stride;
    const int slot = row_scale_slot(p.a.scales, work.m, thread);
#pragma unroll 1
    for (int k = work.k_begin * kBlockK + 16 * vector; k < work.k_end * kBlockK; k += kBlockK) {
      stage.wait_until_empty();
      const uint32_t to = shared_address(stage_tiles<C>(p, stage.index)) + first_row * kBlockK +
                          16 * (vector ^ first_row % 8);
      const int bytes = k < p.schedule.k ? 16 : 0;
      const char* from = source.data + (bytes ? k : 0);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        copy_vector_if(first_row + 16 * i < work.rows, to + 16 * i * kBlockK, from + offsets[i],
                       bytes, source.cache_hint);
      }
      if (thread < work.rows) copy_word(shared_address(stage_scales<C>(stage.index) + slot), scale);
      scale += p.a.scales.k_stride;
      arrive_after_copies(shared_address(stage.full()));
      stage.advance(p);
    }
  }
};

}  // namespace octile::tuned
