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

// Calls `load` with each of the CTA's tiles. Each loader warp finds them for itself. Dense
// tiles go round the CTAs, and grouped ones are drawn from a counter by the one thread that
// `draws`.
template <class C, class Load>
OCTILE_DEVICE void for_each_tile(const Params& p, bool draws, Load load) {
  TileFinder finder;
  uint32_t tile = p.splits.divide(blockIdx.x);
  for (int turn = 0;; turn ^= 1) {
    const Work work = finder.find(p, tile);
    if (work.tokens == 0) return;
    // The later the next tile is drawn, the more evenly the CTAs end. But only a long tile has
    // enough stages in flight to hide the wait for the counter.
    const bool draws_late = p.weight.chunks() > p.memory.stages;
    uint32_t drawn = 0;
    if (draws && !draws_late) drawn = atomicAdd(p.groups.tile_counter, 1);
    load(work);
    if (draws && draws_late) drawn = atomicAdd(p.groups.tile_counter, 1);
    if (p.splits.value > 1) return;
    if (!p.groups.ends) {
      tile += gridDim.x;
      continue;
    }
    uint32_t& next = shared<uint32_t>(memory_start() + p.memory.next_tile + 4 * turn);
    if (draws) next = gridDim.x + drawn;
    meet_threads(kLoaderBarrier, 32 * (1 + token_warps<C>(p)));
    tile = uniform(next);
  }
}

// Loads a tile's rows, which are one box, or a box of gate rows and a box of up rows. One thread
// runs this, and takes issue slots from the math warps, so the loop does little but copy.
template <class C, int kParts>
OCTILE_DEVICE void load_weight_tile(const Params& p, const Work& work, const ChunkRange& chunks,
                                    Stage& stage) {
  const formats::PackedWeight& w = p.weight;
  const int box_rows = p.tile_rows / unsigned(kParts), apart = w.rows >> 1;
  const int padded_rows = round_up(unsigned(w.rows), formats::kPackedRowMultiple);
  // A box may pass the end of the scales, zero points and exponents, where the copies must stop.
  const auto rows_of = [&](int part) {
    return smaller(box_rows, padded_rows - work.first_row - part * apart);
  };
  const auto copy_plane = [&](int offset, const char* from, auto bytes_of) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      load_bytes(stage.start + offset + bytes_of(part * box_rows), from + bytes_of(part * apart),
                 bytes_of(rows_of(part)), stage.full, p.weight_hint);
    }
  };
  const auto row_bytes = [](uint32_t rows) { return rows; };
  const auto point_bytes = [&](uint32_t rows) { return w.entry(rows, 0); };
  const auto scale_bytes = [&](uint32_t rows) { return w.entry(rows, 0) * w.entry_bytes; };
  const int rows = rows_of(0) + (kParts - 1) * rows_of(1);
  const int bytes = p.tile_rows * formats::kChunkBytes + scale_bytes(rows) +
                    C::Format::kHasZeroPoints * point_bytes(rows);
  const uint32_t entry = chunks.begin * w.chunk_entries + w.entry(work.first_row, 0);
  const char* scales = w.scales.of(work.matrix) + entry * w.entry_bytes;
  const char* zero_points = w.zero_points.of(work.matrix) + entry;
#pragma unroll 1
  for (int chunk = chunks.begin; chunk < chunks.end; ++chunk, stage.advance(p)) {
    stage.wait_until_empty();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        load_box(stage.start + p.memory.elements + part * box_rows * formats::kChunkBytes,
                 &p.weight_map, chunk * formats::kChunkBytes, work.first_row + part * apart,
                 work.matrix, stage.full, p.weight_hint);
      }
      copy_plane(p.memory.scales, scales, scale_bytes);
      if constexpr (C::Format::kHasZeroPoints)
        copy_plane(p.memory.zero_points, zero_points, point_bytes);
      if (chunk == chunks.begin) {
        copy_plane(p.memory.row_exponents, w.row_exponents.of(work.matrix) + work.first_row,
                   row_bytes);
        shared<Work>(stage.start + p.memory.work) = work;
      }
      arrive_expecting(stage.full, bytes + (chunk == chunks.begin ? rows : 0));
    }
    scales += w.chunk_entries * w.entry_bytes, zero_points += w.chunk_entries;
  }
}

template <class C>
OCTILE_DEVICE void load_weight(const Params& p) {
  if (!p.reads_early) wait_for_previous_kernel();
  const ChunkRange chunks(p);
  Stage stage(p);
  for_each_tile<C>(p, p.groups.ends && lane_index() == 0, [&](const Work& work) {
    p.gated ? load_weight_tile<C, 2>(p, work, chunks, stage)
            : load_weight_tile<C, 1>(p, work, chunks, stage);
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

// Hopper's TMA can't gather, so threads copy by cp.async, and swizzle as TMA would. Eight threads
// take a token's line, and four tokens in each pass. They keep those tokens' rows in shared memory.
template <class C>
OCTILE_DEVICE void gather_tokens(const Params& p, const Work& work, int warp, Stage& stage) {
  constexpr int kStep = 4 * (C::kLoaderWarps - 1), kPass = 4 * kStep;
  static_assert(kGatheredTokens % kPass == 0);
  const int vector = lane_index() % 8, first = 4 * warp + lane_index() / 8;
  const uint32_t sources = memory_start() + p.memory.sources + 16 * first;
  __syncwarp();
  for (int i = vector; first + i * kStep < work.tokens; i += 8) {
    shared<uint32_t>(sources + i / 4 * 4 * kPass + i % 4 * 4) =
        p.row_tokens[work.first_token + first + i * kStep];
  }
  __syncwarp();
  const ChunkRange chunks(p);
#pragma unroll 1
  for (int chunk = chunks.begin; chunk < chunks.end; ++chunk, stage.advance(p)) {
    stage.wait_until_empty();
    const uint32_t offset = chunk * C::kLines * kLineBytes + 16 * vector;
    uint32_t to = stage.start + first * kLineBytes + 16 * (vector ^ first % 8), from = sources;
#pragma unroll 1
    for (int left = work.tokens - first; left > 0; left -= kPass) {
      const uint4 rows = load_shared_vector(from);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* source = p.x + offset + uint64_t{(&rows.x)[i]} * p.x_row_stride;
#pragma unroll
        for (int line = 0; line < C::kLines; ++line) {
          const bool is_inside = C::kIsFp8 || offset + line * kLineBytes < p.x_row_bytes;
          const uint32_t place =
              (to ^ i * kStep % 8 * 16) + line * p.tile_tokens.value * kLineBytes;
          copy_vector_if(i * kStep < left, place + i * kStep * kLineBytes,
                         source + line * kLineBytes, is_inside ? 16 : 0, p.token_hint);
        }
      }
      to += kPass * kLineBytes, from += 4 * kPass;
    }
    arrive_after_copies(stage.full);
  }
}

template <class C>
OCTILE_DEVICE void load_tokens(const Params& p, int warp) {
  if (warp >= token_warps<C>(p)) return;
  // The release follows the wait, since a layer's later kernels read the groups without waiting.
  WaitOnce wait;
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
  wait_for_copies();  // a warp must not exit with copies in flight
  if (p.splits.value > 1) return;
  stage.wait_until_empty();
  arrive_if(p.row_tokens || lane_index() == 0, stage.full);
}

}  // namespace octile::mixed
