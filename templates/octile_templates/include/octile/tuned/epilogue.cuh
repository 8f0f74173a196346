// Writes a finished tile. Each warp stores its own strips through its own slots of staging, with no
// barrier between warps, so one warpgroup's stores overlap the other's products.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "octile/tuned/mainloop.cuh"
#include "octile/tuned/output.cuh"

namespace octile::tuned {

template <class C>
OCTILE_DEVICE void add_bias(const Params& p, const Work& work, int warp, Accumulators<C>& sums) {
  const int lane = lane_index();
  if constexpr (C::kSwapped) {
#pragma unroll
    for (int half = 0; half < 2 * C::kRowChunks; ++half) {
      const float bias =
          bias_at(p, work.n + strip_row<C>(warp, half / 2) + half % 2 * 8 + lane / 4);
#pragma unroll
      for (int i = 0; i < C::kColumns / 4; ++i) {
        sums[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2] += bias;
      }
    }
  } else {
    float spans[ceil_div(C::kColumns, 32)];
#pragma unroll
    for (int span = 0; 32 * span < C::kColumns; ++span) {
      spans[span] = bias_at(p, work.n + 32 * span + lane);
    }
#pragma unroll
    for (int i = 0; i < C::kColumns / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const float bias = __shfl_sync(kAllLanes, spans[column / 32], column % 32 + lane % 4 * 2);
#pragma unroll
      for (int half = 0; half < 2 * C::kRowChunks; ++half) {
        sums[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2] += bias;
      }
    }
  }
}

// A warp's ring of staging slots, each 16 rows of one TMA store.
template <class C>
struct Staging {
  int warp;
  int next = 0;
  // Slots of a staged tile that TMA has yet to be told of, and where the tile goes.
  int unsent = 0, m, n, batch;

  static constexpr int kSpan = C::kStoreRowBytes / 2, kSpans = C::kColumns / kSpan;
  static constexpr int kTileSlots = C::kRowChunks * kSpans;

  OCTILE_DEVICE void send_one(const Params& p) {
    const unsigned index = kTileSlots - unsent--;
    if (cute::elect_one_sync() && !(p.dev & 128)) {
      cute::SM90_TMA_STORE_3D::copy(&p.out_map, slot(p, index), n + index % kSpans * kSpan,
                                    m + strip_row<C>(0, index / kSpans), batch);
    }
  }

  OCTILE_DEVICE void send_all(const Params& p) {
#pragma unroll 1
    while (unsent > 0) send_one(p);
    cute::tma_store_arrive();
  }

  OCTILE_DEVICE unsigned char* slot(const Params& p, int index) const {
    return shared_memory + p.staging_offset + (warp * p.staging_slots + index) * C::kSlotBytes;
  }

  // The ring is reused only after TMA has read all of it.
  OCTILE_DEVICE unsigned char* acquire(const Params& p) {
    if (next == p.staging_slots) {
      cute::tma_store_wait<0>();
      __syncwarp();
      next = 0;
    }
    return slot(p, next++);
  }

  static OCTILE_DEVICE int swizzled(int row, int byte) {
    const int offset = row * C::kStoreRowBytes + byte;
    return offset ^ (offset / 128 % (C::kStoreRowBytes / 16) * 16);
  }

  // Sends the last `count` slots, which hold neighbouring spans of columns from `n` on.
  template <bool kAdds>
  OCTILE_DEVICE void send(const Params& p, const Work& work, int row, int n, int span,
                          int count) const {
    cute::tma_store_fence();
    __syncwarp();
    const int batch = p.out.batched ? work.batch : 0;
#pragma unroll 1
    for (int index = next - count; index < next; ++index, n += span) {
      if (cute::elect_one_sync()) {
        if constexpr (kAdds) {
          cute::SM90_TMA_REDUCE_ADD_3D::copy(&p.out_map, slot(p, index), n, work.m + row, batch);
        } else {
          cute::SM90_TMA_STORE_3D::copy(&p.out_map, slot(p, index), n, work.m + row, batch);
        }
      }
    }
    cute::tma_store_arrive();
  }
};

// A strip of a 16-bit, aligned output.
template <class C, class T>
OCTILE_DEVICE void store_packed_strip(const Params& p, const Work& work, Staging<C>& staging,
                                      int row, const float* sums) {
  constexpr int kSpan = C::kStoreRowBytes / 2, kSpans = C::kColumns / kSpan;
  const int lane = lane_index();
  int pending = 0;
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    const uint32_t slot = shared_address(staging.acquire(p));
#pragma unroll
    for (int column = 0; column < kSpan; column += 16) {
      const float* from = sums + (span * kSpan + column) / 2;
      store_matrices(slot + staging.swizzled(lane % 16, 2 * column + lane / 16 * 16), pack<T>(from),
                     pack<T>(from + 2), pack<T>(from + 4), pack<T>(from + 6));
    }
    ++pending;
    if (span + 1 == kSpans || staging.next == p.staging_slots) {
      staging.template send<false>(p, work, row, work.n + (span + 1 - pending) * kSpan, kSpan,
                                   pending);
      pending = 0;
    }
  }
}

// All of a warp's strips at once, where staging holds them.
template <class C, class T>
OCTILE_DEVICE void store_packed_tile(const Params& p, const Work& work, Staging<C>& staging,
                                     const Accumulators<C>& sums) {
  constexpr int kSpan = Staging<C>::kSpan, kSpans = Staging<C>::kSpans;
  const int lane = lane_index();
  cute::tma_store_wait<0>();
  __syncwarp();
  const uint32_t first = shared_address(staging.slot(p, 0));
#pragma unroll
  for (int index = 0; index < Staging<C>::kTileSlots; ++index) {
#pragma unroll
    for (int column = 0; column < kSpan; column += 16) {
      const float* from = sums[index / kSpans] + (index % kSpans * kSpan + column) / 2;
      store_matrices(
          first + index * C::kSlotBytes + staging.swizzled(lane % 16, 2 * column + lane / 16 * 16),
          pack<T>(from), pack<T>(from + 2), pack<T>(from + 4), pack<T>(from + 6));
    }
  }
  cute::tma_store_fence();
  __syncwarp();
  staging.next = p.staging_slots;
  staging.unsent = Staging<C>::kTileSlots;
  staging.m = work.m + strip_row<C>(staging.warp, 0);
  staging.n = work.n;
  staging.batch = p.out.batched ? work.batch : 0;
  if constexpr (C::kDev & 8) {
    staging.send_one(p);
  } else {
#pragma unroll
    for (int index = 0; index < Staging<C>::kTileSlots; ++index) staging.send_one(p);
    cute::tma_store_arrive();
  }
}

// The same, where the group ends inside the strip and TMA would overwrite the next one's rows.
template <class C, class T>
OCTILE_DEVICE void store_packed_rows(const Params& p, const Work& work, int row,
                                     const float* sums) {
  const int column = lane_index() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int m = row + lane_index() / 4 + 8 * half;
    const int columns = m < work.rows ? p.n - work.n : 0;
    T* address = tile_origin<T>(p.out, work) + m * p.out.row_stride + column;
#pragma unroll
    for (int group = 0; group < C::kColumns / 8; ++group) {
      store_word_if(8 * group < columns, address + 8 * group, pack<T>(sums + 4 * group + 2 * half));
    }
  }
}

// Any strip, staged in float32. The loop is rolled to keep the code small.
template <class C>
OCTILE_DEVICE void store_float_strips(const Params& p, const Work& work, Staging<C>& staging,
                                      const Accumulators<C>& sums) {
  constexpr int kSpan = C::kStoreRowBytes / 4, kSpans = C::kColumns / kSpan;
  const int lane = lane_index();
#pragma unroll 1
  for (int piece = 0; piece < C::kRowChunks * kSpans; ++piece) {
    const int row = strip_row<C>(staging.warp, piece / kSpans), column = piece % kSpans * kSpan;
    if (row >= work.rows) break;
    unsigned char* slot = staging.acquire(p);
#pragma unroll
    for (int candidate = 0; candidate < C::kRowChunks * kSpans; ++candidate) {
      if (candidate != piece) continue;
      const float* from = sums[candidate / kSpans] + candidate % kSpans * kSpan / 2;
#pragma unroll
      for (int i = 0; i < kSpan / 4; ++i) {
        const int offset = staging.swizzled(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
        store_pair(shared_address(slot) + offset, from[2 * i], from[2 * i + 1]);
      }
    }
    if (p.out.dtype == OCTILE_FLOAT32 && p.out.aligned &&
        (p.out.clipped || row + kStripRows <= work.rows)) {
      if (p.out.accumulate) {
        staging.template send<true>(p, work, row, work.n + column, kSpan, 1);
      } else {
        staging.template send<false>(p, work, row, work.n + column, kSpan, 1);
      }
      continue;
    }
    __syncwarp();
    const int n = column + lane % kSpan;
    const int rows = smaller(work.rows - row, kStripRows);
    with_type(p.out.dtype, [&](auto type) {
      auto* origin = tile_origin<decltype(type)>(p.out, work) + row * p.out.row_stride + n;
#pragma unroll 1
      for (int first = 0; first < rows; first += 32 / kSpan) {
        const int m = first + lane / kSpan;
        const float value = *reinterpret_cast<float*>(slot + staging.swizzled(m, lane % kSpan * 4));
        if (m < rows && work.n + n < p.n) store_value(p.out, origin + m * p.out.row_stride, value);
      }
    });
  }
}

template <class C>
OCTILE_DEVICE void store_tile(const Params& p, const Work& work, Staging<C>& staging,
                              const Accumulators<C>& sums) {
  if constexpr (!C::kSwapped) {
    if (p.out.dtype == OCTILE_FLOAT32 || !p.out.aligned || p.out.accumulate) {
      return store_float_strips<C>(p, work, staging, sums);
    }
  }
  with_type(p.out.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!C::kSwapped && sizeof(T) == 2) {
      const int end = strip_row<C>(staging.warp, C::kRowChunks - 1) + kStripRows;
      if (p.staging_slots >= Staging<C>::kTileSlots && end <= work.rows) {
        return store_packed_tile<C, T>(p, work, staging, sums);
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < C::kRowChunks; ++chunk) {
      const int row = strip_row<C>(staging.warp, chunk);
      if constexpr (C::kSwapped) {
#pragma unroll
        for (int column = 0; column < C::kColumns; column += 8) {
          store_quad<C, T>(p, work, row, column, sums[chunk] + column / 2);
        }
      } else if constexpr (sizeof(T) == 2) {
        if (row >= work.rows) break;
        if (p.out.clipped || row + kStripRows <= work.rows) {
          store_packed_strip<C, T>(p, work, staging, row, sums[chunk]);
        } else {
          store_packed_rows<C, T>(p, work, row, sums[chunk]);
        }
      }
    }
  });
}

}  // namespace octile::tuned
