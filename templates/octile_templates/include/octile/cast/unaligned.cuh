// Accesses of 16 bytes for lines that don't start or end on 16 bytes, as in a matrix of an odd
// size.
//
// A team is 8, 16 or 32 lanes with neighbouring runs of one line. Its bytes pass through a slot of
// shared memory, where they are shifted, so that global memory sees whole and aligned vectors. A
// load may read up to 15 bytes on either side of its line, but none past the tensor's allocation.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/async.cuh"
#include "octile/common/shifting.cuh"
#include "octile/common/warp.cuh"

namespace octile::cast {

// As copy_vector, in a tensor that ends at `end`. compute-sanitizer counts every copy as 16 bytes,
// so the vector in which the tensor ends is copied in smaller pieces.
OCTILE_DEVICE void copy_vector_within(const char* end, char* to, const char* from, int bytes) {
  if (OCTILE_UNLIKELY(from + 16 > end && bytes > 0)) {
#pragma unroll 1
    for (int first = 0; first < 16; first += 4) {
      if (first + 4 <= bytes) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + first)),
                     "l"(from + first)
                     : "memory");
        continue;
      }
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (first + i < bytes)
          word |= global<uint8_t>(const_cast<char*>(from) + first + i) << 8 * i;
      }
      *reinterpret_cast<uint32_t*>(to + first) = word;
    }
  } else {
    copy_vector(to, from, bytes);
  }
}

// Reads words from any offset in shared memory, and up to four bytes after them.
template <int kWords>
OCTILE_DEVICE void read_shifted(const char* slot, int offset, uint32_t (&words)[kWords]) {
  const auto* from = reinterpret_cast<const uint32_t*>(slot + (offset & ~3));
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __funnelshift_r(from[i], from[i + 1], 8 * offset);
}

// The ways to access runs. Each has `load`, which starts to load a run, `arrived`, which returns
// that run from what `load` gave, and `store`. `input` counts the runs that a step loads.

// Each thread accesses its own runs, as load_run and store_run do.
template <bool kIsWhole>
struct Direct {
  static constexpr bool kWhole = kIsWhole;

  template <class T, int kCount>
  OCTILE_DEVICE Run<T, kCount> load(const Cursor& cursor, const Inside<kCount>& inside, int line,
                                    int = 0) const {
    return load_run<T, kWhole>(cursor, inside, line);
  }

  template <class AnyRun>
  OCTILE_DEVICE AnyRun arrived(const AnyRun& run, const Cursor&, int, int = 0) const {
    return run;
  }

  template <class T, int kCount>
  OCTILE_DEVICE void store(const Cursor& cursor, const Inside<kCount>& inside, int line,
                           const Run<T, kCount>& run) const {
    store_run<kWhole>(cursor, inside, line, run);
  }
};

using Strided = Direct<false>;

// A team accesses its runs of one contiguous line together. Whole warps call these.
struct Shifted {
  static constexpr bool kWhole = false;
  uint32_t lanes;
  char* slots;              // one for each input; a store reuses the first
  int elements;             // of the team's runs, that lie inside the matrix
  bool is_loading = false;  // the loads have been started already

  // The lanes of a team, where that many threads, a power of two or whole warps, share a line.
  static OCTILE_DEVICE uint32_t lanes_of(uint32_t threads) { return smaller(threads, 32u); }

  // The elements of a team's runs that lie inside a line, which has `left` from `position` 0 on.
  // The thread's own run starts at `position`.
  template <int kCount>
  static OCTILE_DEVICE int elements_of(uint32_t lanes, uint32_t position, int64_t left) {
    const int first = position & -(lanes * kCount);
    return clamp<int>(int(clamp<int64_t>(left, 0, 1 << 30)) - first, 0, lanes * kCount);
  }

  // A team's slots for a step, from `offset` on in the CTA's dynamic shared memory. Each kTeamLanes
  // lanes have `bytes` of that for each step.
  static OCTILE_DEVICE char* slots_of(uint32_t lanes, int step, int bytes, int offset = 0) {
    extern __shared__ __align__(16) char memory[];
    return memory + offset + (step * blockDim.x + (threadIdx.x & -lanes)) / kTeamLanes * bytes;
  }

  OCTILE_DEVICE int lane() const { return threadIdx.x & (lanes - 1); }

  OCTILE_DEVICE char* slot(int input, int run_bytes) const {
    return slots + input * (lanes * run_bytes + 16);
  }

  template <class T, int kCount>
  OCTILE_DEVICE Run<T, kCount> load(const Cursor& cursor, const Inside<kCount>&, int line,
                                    int input = 0) const {
    constexpr int kBytes = kCount * sizeof(T);
    if (is_loading) return {};
    __syncwarp();  // the slot's earlier contents have been read
    const char* const from = cursor.at(line) - lane() * kBytes;
    const int skipped = misalignment(from), end = elements ? skipped + elements * sizeof(T) : 0;
#pragma unroll
    for (int i = 0; i <= kBytes / 16; ++i) {
      const int offset = 16 * (i * lanes + lane());
      if (i == kBytes / 16 && offset > lanes * kBytes) break;
      copy_vector_within(cursor.end, slot(input, kBytes) + offset, from + (offset - skipped),
                         clamp(end - offset, 0, 16));
    }
    return {};
  }

  template <class AnyRun>
  OCTILE_DEVICE AnyRun arrived(AnyRun run, const Cursor& cursor, int line, int input = 0) const {
    wait_for_copies();
    __syncwarp();
    const int offset = lane() * sizeof run;
    read_shifted(slot(input, sizeof run), misalignment(cursor.at(line) - offset) + offset,
                 run.words);
    return run;
  }

  template <class T, int kCount>
  OCTILE_DEVICE void store(const Cursor& cursor, const Inside<kCount>&, int line,
                           const Run<T, kCount>& run) const {
    constexpr int kBytes = sizeof run;
    static_assert(kBytes % 16 == 0);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < run.kWords; i += 4) {
      *reinterpret_cast<uint4*>(slots + lane() * kBytes + 4 * i) = {
          run.words[i], run.words[i + 1], run.words[i + 2], run.words[i + 3]};
    }
    __syncwarp();
    char* const to = cursor.at(line) - lane() * kBytes;
    const Pieces pieces(to, elements * sizeof(T));
#pragma unroll
    for (int i = 0; i < kBytes / 16; ++i) {
      const int offset = 16 * (i * lanes + lane());
      uint32_t words[4];
      read_shifted(slots, pieces.head + offset, words);
      store_vector_if(offset < pieces.body, to + pieces.head + offset,
                      {words[0], words[1], words[2], words[3]});
    }
    using Bits = typename Run<T, kCount>::Bits;
#pragma unroll 1
    for (int edge = lane() * sizeof(T); edge < pieces.edges; edge += lanes * sizeof(T)) {
      const int offset = pieces.offset_of(edge);
      global<Bits>(to + offset) = *reinterpret_cast<const Bits*>(slots + offset);
    }
  }
};

}  // namespace octile::cast
