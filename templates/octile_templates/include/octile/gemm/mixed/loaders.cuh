// The loader warps. The first loads the weight, and the others load the tokens.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/mixed/pipeline.cuh"
#include "octile/gemm/mixed/tiles.cuh"

namespace octile::mixed {

// TMA needs one warp for the tokens. Gathering takes all that there are.
template <class C>
OCTILE_DEVICE int token_warps(const Params& p) {
  return p.row_tokens ? C::kLoaderWarps - 1 : 1;
}

// Calls `load` with each of the CTA's tiles. Each loader warp finds them for itself.
template <class C, class Load>
OCTILE_DEVICE void for_each_tile(const Params& p, bool draws, Load load) {
  TileFinder finder;
  uint32_t tile = p.splits.divide(blockIdx.x);
  for (int turn = 0;; turn ^= 1) {
    const Work work = finder.find(p, tile);
    if (work.tokens == 0) return;
    uint32_t drawn = 0;
    if (draws && p.groups.tile_counter) drawn = atomicAdd(p.groups.tile_counter, 1);
    load(work);
    if (p.splits.value > 1) return;
    if (!p.groups.tile_counter) {
      tile += gridDim.x;
      continue;
    }
    uint32_t& next = shared<uint32_t>(memory_start() + p.memory.next_tile + 4 * turn);
    if (draws) next = gridDim.x + drawn;
    sync_threads(kLoaderBarrier, 32 * (1 + token_warps<C>(p)));
    tile = uniform(next);
  }
}

// Loads one chunk of a tile's rows, or of its gate rows and its up rows.
template <class C>
OCTILE_DEVICE void load_weight_chunk(const Params& p, const Work& work, int chunk, bool is_first,
                                     const Stage& stage) {
  const formats::PackedWeight& w = p.weight;
  const uint32_t to = stage.start, full = stage.full;
  const int box_rows = p.tile_rows >> p.gated;
  if (is_first) shared<Work>(to + p.memory.work) = work;
  int bytes = 0;
#pragma unroll 1
  for (int part = 0; part <= p.gated; ++part) {
    const int row = work.first_row + part * (w.rows >> 1), slot = part * box_rows;
    load_box(to + p.memory.elements + slot * formats::kChunkBytes, &p.weight_map,
             chunk * formats::kChunkBytes, row, work.matrix, full, p.weight_hint);
    bytes += box_rows * formats::kChunkBytes;
    const auto copy = [&](int offset, const formats::PackedTensor& from, uint32_t first, int size) {
      load_bytes(to + offset, from.of(work.matrix) + first, size, full, p.weight_hint);
      bytes += size;
    };
    const int rows =
        smaller<int>(box_rows, round_up(unsigned(w.rows), formats::kPackedRowMultiple) - row);
    const uint32_t entry = chunk * w.chunk_entries + w.entry(row, 0);
    copy(p.memory.scales + w.entry(slot, 0) * w.entry_bytes, w.scales, entry * w.entry_bytes,
         w.entry(rows, 0) * w.entry_bytes);
    if constexpr (C::Format::kHasZeroPoints)
      copy(p.memory.zero_points + w.entry(slot, 0), w.zero_points, entry, w.entry(rows, 0));
    if (is_first) copy(p.memory.row_exponents + slot, w.row_exponents, row, rows);
  }
  arrive_expecting(full, bytes);
}

template <class C>
OCTILE_DEVICE void load_weight(const Params& p) {
  if (!p.reads_early) wait_for_previous_kernel();
  const ChunkRange chunks(p);
  Stage stage(p);
  for_each_tile<C>(p, lane_index() == 0, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk, stage.advance(p)) {
      stage.wait_until_empty();
      if (cute::elect_one_sync())
        load_weight_chunk<C>(p, work, chunk, chunk == chunks.begin, stage);
    }
  });
  if (p.splits.value > 1) return;
  stage.wait_until_empty();
  if (cute::elect_one_sync()) {
    shared<Work>(stage.start + p.memory.work) = {};
    arrive_if(true, stage.full);
  }
}

// A stage holds the first line of every token, and then any second line of every token.
template <class C>
OCTILE_DEVICE void copy_token_chunk(const Params& p, const Work& work, int chunk,
                                    const Stage& stage) {
  constexpr int kLineColumns = formats::kChunk / C::kLines;
  int token = 0;
#pragma unroll 1
  for (; token < work.tokens; token += p.token_box) {
#pragma unroll
    for (int line = 0; line < C::kLines; ++line) {
      load_box(stage.start + (line * p.tile_tokens.value + token) * kLineBytes, &p.token_map,
               (chunk * C::kLines + line) * kLineColumns, work.first_token + token, 0, stage.full,
               p.token_hint);
    }
  }
  arrive_expecting(stage.full, token * C::kLines * kLineBytes);
}

// Hopper's TMA can't gather, so threads copy by cp.async, and swizzle as TMA would. Each warp keeps
// the sources of its own tokens in shared memory.
template <class C>
OCTILE_DEVICE void gather_tokens(const Params& p, const Work& work, int warp, Stage& stage) {
  constexpr int kVectors = 8 * C::kLines, kWarpTokens = 32 / kVectors;
  constexpr int kStep = kWarpTokens * (C::kLoaderWarps - 1);
  const uint32_t sources = memory_start() + p.memory.sources;
  const int vector = lane_index() % kVectors, first = warp * kWarpTokens + lane_index() / kVectors;
  __syncwarp();
  for (int token = first + vector * kStep; token < work.tokens; token += kVectors * kStep)
    shared<uint32_t>(sources + 4 * token) = p.row_tokens[work.first_token + token];
  __syncwarp();
  const ChunkRange chunks(p);
#pragma unroll 1
  for (int chunk = chunks.begin; chunk < chunks.end; ++chunk, stage.advance(p)) {
    stage.wait_until_empty();
    const uint32_t offset = 16 * (chunk * kVectors + vector);
    const int bytes = offset < p.x_row_bytes ? 16 : 0;
    const char* from = p.x + (bytes ? offset : 0);
    const uint32_t to = stage.start + vector / 8 * p.tile_tokens.value * kLineBytes;
#pragma unroll 4
    for (int token = first; token < work.tokens; token += kStep) {
      const uint64_t row = shared<uint32_t>(sources + 4 * token);
      copy_vector_if(true, to + token * kLineBytes + 16 * ((vector ^ token) & 7),
                     from + row * p.x_row_stride, bytes, p.token_hint);
    }
    arrive_after_copies(stage.full);
  }
}

template <class C>
OCTILE_DEVICE void load_tokens(const Params& p, int warp) {
  if (warp >= token_warps<C>(p)) return;
  // The release follows the wait, since a layer's later kernels read the groups without waiting.
  bool has_waited = false;
  const auto wait = [&] {
    if (!has_waited) wait_for_previous_kernel(), release_next_kernel();
    has_waited = true;
  };
  if (p.groups.ends && !p.reads_early) wait();
  Stage stage(p);
  for_each_tile<C>(p, false, [&](const Work& work) {
    wait();
    if (p.row_tokens) return gather_tokens<C>(p, work, warp, stage);
    const ChunkRange chunks(p);
#pragma unroll 1
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk, stage.advance(p)) {
      stage.wait_until_empty();
      if (cute::elect_one_sync()) copy_token_chunk<C>(p, work, chunk, stage);
    }
  });
  wait();
  asm volatile("cp.async.wait_all;" ::: "memory");  // a warp must not exit with copies in flight
  if (p.splits.value > 1) return;
  stage.wait_until_empty();
  arrive_if(p.row_tokens || lane_index() == 0, stage.full);
}

}  // namespace octile::mixed
