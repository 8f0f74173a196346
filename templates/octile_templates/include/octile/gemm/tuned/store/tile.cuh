// Stores a finished tile in the fastest way that the output's type and alignment allow.
#pragma once

#include "octile/common/ptx.cuh"
#include "octile/common/shifting.cuh"
#include "octile/gemm/tuned/store/staging.cuh"

namespace octile::tuned {

// Stores a strip of 16-bit output in which the group ends. TMA would overwrite the next group's
// rows.
template <class C, class T>
OCTILE_DEVICE void store_packed_rows(const Params& p, const Work& work, int row,
                                     const float* accumulators) {
  const int column = lane_index() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int m = row + lane_index() / 4 + 8 * half;
    const int columns = m < work.rows ? p.n - work.n : 0;
    T* address = tile_origin<T>(p.out, work) + m * p.out.row_stride + column;
#pragma unroll
    for (int group = 0; group < C::kColumns / 8; ++group) {
      store_word_if(8 * group < columns, address + 8 * group,
                    pack<T>(accumulators + 4 * group + 2 * half));
    }
  }
}

// Stores a swapped strip of aligned 16-bit output. It is transposed in registers first, so that a
// token's 16 values are written as one sector.
template <class C, class T>
OCTILE_DEVICE void store_transposed_strip(const Params& p, const Work& work, int row,
                                          const float* accumulators) {
  const bool odd = lane_index() % 2;
  const int n = row + odd * 8 + lane_index() % 4 / 2 * 4, token = lane_index() / 4;
  const int tokens = work.n + n < p.n ? work.rows : 0;
  T* address = tile_origin<T>(p.out, work) + token * p.out.row_stride + n;
#pragma unroll
  for (int first = 0; first < C::kColumns; first += 8, address += 8 * p.out.row_stride) {
    const uint32_t upper = transpose_matrix(pack<T>(accumulators + first / 2));
    const uint32_t lower = transpose_matrix(pack<T>(accumulators + first / 2 + 2));
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
    store_words_if(first + token < tokens, address,
                   odd ? uint2{theirs, lower} : uint2{upper, theirs});
  }
}

// Stores 16-bit output whose rows don't start or end on 16 bytes, which TMA can't. It is staged as
// for TMA, and then eight lanes shift each row into aligned vectors.
template <class C>
OCTILE_DEVICE void store_shifted_strips(const Params& p, const Work& work, DeferredTile<C> staged,
                                        const Accumulators<C>& accumulators) {
  constexpr int kRowLanes = 8, kRowsAtOnce = 32 / kRowLanes, kRowBytes = 2 * C::kColumns;
  staged.hold(p, work, C::kChunks);
#pragma unroll
  for (int chunk = 0; chunk < C::kChunks; ++chunk) staged.stage(p, accumulators, chunk);
  const int lane = lane_index() % kRowLanes, bytes = 2 * clamp(p.n - work.n, 0, C::kColumns);
#pragma unroll 1
  for (int own = lane_index() / kRowLanes; own < C::kChunks * kStripRows; own += kRowsAtOnce) {
    const int chunk = own / kStripRows, row = own % kStripRows;
    const int m = strip_row<C>(staged.warp, chunk) + row;
    const uint32_t strip = shared_address(Slots<C>::at(p, staged.warp, chunk * staged.kSpans));
    const auto from = [&](unsigned byte) {
      return strip + byte / C::kStoreRowBytes * C::kSlotBytes +
             Slots<C>::swizzled(row, byte % C::kStoreRowBytes);
    };
    char* const to =
        reinterpret_cast<char*>(tile_origin<uint16_t>(p.out, work) + m * p.out.row_stride);
    const Pieces pieces(to, m < work.rows ? bytes : 0);
#pragma unroll
    for (int first = 0; first < kRowBytes; first += 16 * kRowLanes) {
      const int offset = first + 16 * lane;
      const auto vector = [&](int byte) {
        return load_shared_vector(from(smaller(byte, kRowBytes - 16)));
      };
      store_vector_if(offset < pieces.body, to + pieces.head + offset,
                      bytes_from(vector(offset), vector(offset + 16), pieces.head));
    }
#pragma unroll 1
    for (int edge = 2 * lane; edge < pieces.edges; edge += 2 * kRowLanes) {
      const int offset = pieces.offset_of(edge);
      global<uint16_t>(to + offset) = load_shared_half_word(from(offset));
    }
  }
}

// Has TMA store a slot of float32, or add it to the output.
OCTILE_DEVICE void send_floats(const Params& p, const CUtensorMap& map, const void* slot, int m,
                               int n, int batch) {
  cute::tma_store_fence();
  __syncwarp();
  if (cute::elect_one_sync()) {
    if (p.out.accumulate) {
      cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, slot, n, m, batch);
    } else {
      cute::SM90_TMA_STORE_3D::copy(&map, slot, n, m, batch);
    }
  }
  cute::tma_store_arrive();
}

// Stores float32 output, or adds to any type, at any alignment. It is staged in float32, and the
// loop is rolled to keep the code small.
template <class C>
OCTILE_DEVICE void store_float_strips(const Params& p, const CUtensorMap& map, const Work& work,
                                      SlotRing<C>& ring, const Accumulators<C>& accumulators) {
  constexpr int kSpan = C::kStoreRowBytes / 4, kSpans = C::kColumns / kSpan;
  const int lane = lane_index();
#pragma unroll 1
  for (int piece = 0; piece < C::kChunks * kSpans; ++piece) {
    const int row = strip_row<C>(ring.warp, piece / kSpans), column = piece % kSpans * kSpan;
    if (row >= work.rows) break;
    unsigned char* slot = ring.acquire(p);
#pragma unroll
    for (int candidate = 0; candidate < C::kChunks * kSpans; ++candidate) {
      if (candidate != piece) continue;
      const float* from = accumulators[candidate / kSpans] + candidate % kSpans * kSpan / 2;
#pragma unroll
      for (int i = 0; i < kSpan / 4; ++i) {
        const int offset = Slots<C>::swizzled(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
        store_pair(shared_address(slot) + offset, from + 2 * i);
      }
    }
    if (p.out.dtype == OCTILE_FLOAT32 && p.out.aligned &&
        (p.out.clipped || row + kStripRows <= work.rows)) {
      send_floats(p, map, slot, work.m + row, work.n + column, p.out.batched ? work.batch : 0);
      continue;
    }
    __syncwarp();
    const int n = column + lane % kSpan;
    const int rows = work.n + n < p.n ? smaller(work.rows - row, kStripRows) : 0;
    with_type(p.out.dtype, [&](auto type) {
      auto* origin = tile_origin<decltype(type)>(p.out, work) + row * p.out.row_stride + n;
      constexpr int kStep = 32 / kSpan, kInFlight = smaller(4, kStripRows / kStep);
#pragma unroll 1
      for (int first = lane / kSpan; first < rows; first += kInFlight * kStep) {
        float values[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int offset = Slots<C>::swizzled(first + i * kStep, lane % kSpan * 4);
          values[i] = *reinterpret_cast<float*>(slot + offset);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int m = first + i * kStep;
          if (m < rows) store_value(p.out, origin + m * p.out.row_stride, values[i]);
        }
      }
    });
  }
}

// Stores the tile, except for the strips that it leaves to `deferred`.
template <class C>
OCTILE_DEVICE void store_tile(const Params& p, const Work& work, DeferredTile<C>& deferred,
                              SlotRing<C>& ring, const Accumulators<C>& accumulators) {
  if constexpr (C::kSwapped) {
    with_type(p.out.dtype, [&](auto type) {
#pragma unroll
      for (int chunk = 0; chunk < C::kChunks; ++chunk) {
        // Only decoded formats use swapped tiles for many tokens, where this store matters.
        if constexpr (C::kDecodes && sizeof(type) == 2) {
          if (p.out.aligned && !p.out.accumulate) {
            store_transposed_strip<C, decltype(type)>(p, work, strip_row<C>(ring.warp, chunk),
                                                      accumulators[chunk]);
            continue;
          }
        }
#pragma unroll
        for (int column = 0; column < C::kColumns; column += 8) {
          store_quad<C, decltype(type)>(p, work, strip_row<C>(ring.warp, chunk), column,
                                        accumulators[chunk] + column / 2);
        }
      }
    });
  } else if (p.out.dtype == OCTILE_FLOAT32 || p.out.accumulate) {
    store_float_strips<C>(p, deferred.map, work, ring, accumulators);
  } else if (!p.out.aligned) {
    store_shifted_strips<C>(p, work, deferred, accumulators);
  } else {
    int strips = 0;
#pragma unroll
    for (int chunk = 0; chunk < C::kChunks; ++chunk) {
      const int row = strip_row<C>(ring.warp, chunk);
      if (row >= work.rows) break;
      if (p.out.clipped || row + kStripRows <= work.rows) {
        ++strips;
      } else if (p.out.dtype == OCTILE_BFLOAT16) {
        store_packed_rows<C, __nv_bfloat16>(p, work, row, accumulators[chunk]);
      } else {
        store_packed_rows<C, __half>(p, work, row, accumulators[chunk]);
      }
    }
    if (strips > 0) deferred.hold(p, work, strips);
  }
}

}  // namespace octile::tuned
