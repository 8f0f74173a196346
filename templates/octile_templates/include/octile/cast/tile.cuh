// A tile of the input in shared memory, which threads read in runs along either dimension.
#pragma once

#include "octile/cast/unaligned.cuh"
#include "octile/common/dependent_launch.cuh"

namespace octile::cast {

template <class T, int kCount, int kLines, int kLength, int kThreads>
struct Tile {
  static constexpr int kLineBytes = kLength * sizeof(T);
  // Each kCount lines start a little later, so the lanes of a transposed read hit different banks.
  static constexpr int kSkewBytes = larger(128 / (kLines / kCount), 16);
  static constexpr int kBytes = kLines * kLineBytes + kLines / kCount * kSkewBytes;
  char* memory;

  OCTILE_DEVICE char* at(uint32_t line, uint32_t position) const {
    return memory + line * kLineBytes + line / kCount * kSkewBytes + position * sizeof(T);
  }

  // Copies the input in; what lies outside the matrix becomes zero.
  struct Filler {
    static constexpr int kChunk = 16 / sizeof(T), kStride = kThreads / (kLength / kChunk);
    static constexpr int kInFlight = 8, kShiftedTogether = 4;
    static_assert(kLines % (kInFlight * kStride) == 0);
    uint32_t first, position;
    Cursor x;
    Inside<kChunk> inside;

    OCTILE_DEVICE Filler(const Params& p, const Place& corner)
        : first(threadIdx.x / (kLength / kChunk)),
          position(threadIdx.x % (kLength / kChunk) * kChunk),
          x(p.x, corner.moved(first, position)),
          inside(corner.moved(first, position), p.lines, p.length) {}

    OCTILE_DEVICE void prefetch() const {
#pragma unroll
      for (int line = 0; line < kLines; line += kStride) {
        if (inside.has(line)) prefetch_line(x.at(line));
      }
    }

    // Going through registers streams about 1% faster than cp.async does.
    OCTILE_DEVICE void fill(const Params& p, const Place& corner, const Tile& tile) const {
      const auto place = [&](int line) -> uint4& {
        return *reinterpret_cast<uint4*>(tile.at(first + line, position));
      };
      if (p.whole_runs && (p.length % kChunk == 0 || corner.position + kLength <= p.length)) {
#pragma unroll 1
        for (int line = 0; line < kLines; line += kInFlight * kStride) {
          uint4 chunks[kInFlight] = {};
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) {
            if (inside.has(line + i * kStride)) chunks[i] = load_once(x.at(line + i * kStride));
          }
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) place(line + i * kStride) = chunks[i];
        }
      } else if (p.shifts && x.step == sizeof(T)) {
        fill_shifted(tile, Inside<kLength>(corner.moved(first, 0), p.lines, p.length));
      } else {
#pragma unroll 1
        for (int line = 0; line < kLines; line += kStride) {
          const auto run = load_run<T, false>(x, inside, line);
          place(line) = {run.words[0], run.words[1], run.words[2], run.words[3]};
        }
      }
      __syncthreads();
    }

    // Copies the aligned vectors that hold each line, and then shifts them into place. A misaligned
    // line spans one vector more than the tile holds, so each line's last one lies after the tile.
    OCTILE_DEVICE void fill_shifted(const Tile& tile, const Inside<kLength>& lines) const {
      static_assert(16 * kLines <= kThreads / kTeamLanes * slot_bytes(16));
      static_assert(kStride * sizeof(T) % 16 == 0, "a thread's lines are all misaligned alike");
      static_assert(kLines / kStride <= kLength / kChunk);
      const int offset = position * sizeof(T), skipped = misalignment(x.first);
      const int end = skipped + lines.elements * sizeof(T);
      const auto extra = [&](int line) { return tile.memory + kBytes + 16 * line; };
      const auto next = [&](int line) {
        return position + kChunk == kLength ? extra(line) : tile.at(line, position + kChunk);
      };
#pragma unroll
      for (int line = 0; line < kLines; line += kStride) {
        copy_vector_within(x.end, tile.at(first + line, position), x.at(line) - skipped,
                           lines.has(line) ? clamp(end - offset, 0, 16) : 0);
      }
      if (const int line = position / kChunk * kStride; line < kLines) {
        copy_vector_within(x.end, extra(first + line), x.at(line) - skipped + (kLineBytes - offset),
                           lines.has(line) ? larger(end - kLineBytes, 0) : 0);
      }
      wait_for_copies();
      __syncwarp();
#pragma unroll 1
      for (int line = 0; line < kLines; line += kShiftedTogether * kStride) {
        uint4 chunks[kShiftedTogether];
#pragma unroll
        for (int i = 0; i < kShiftedTogether; ++i) {
          const int own = first + line + i * kStride;
          chunks[i] = bytes_from(*reinterpret_cast<uint4*>(tile.at(own, position)),
                                 *reinterpret_cast<uint4*>(next(own)), skipped);
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kShiftedTogether; ++i) {
          *reinterpret_cast<uint4*>(tile.at(first + line + i * kStride, position)) = chunks[i];
        }
      }
    }
  };

  // A thread's runs of the tile or of its transpose. Neighbouring lanes get neighbouring runs.
  template <bool kTransposed>
  struct Walk {
    static constexpr int kRuns = (kTransposed ? kLines : kLength) / kCount;
    // A transposed read takes whole words, so it gets the runs of that many lines together.
    static constexpr int kTogether = kTransposed ? 4 / sizeof(T) : 1;
    uint32_t first = threadIdx.x / kRuns * kTogether, position = threadIdx.x % kRuns * kCount;

    // Calls visit(line, values), counting lines from `first`.
    template <class Visit>
    OCTILE_DEVICE void for_each(const Tile& tile, Visit&& visit) const {
      constexpr int kEnd = kTransposed ? kLength : kLines, kStride = kThreads / kRuns * kTogether;
#pragma unroll 1
      for (int line = 0; line < kEnd; line += kStride) {
        float values[kCount];
        if constexpr (kTransposed) {
          const char* from = tile.at(position, first + line);
          uint32_t words[kCount];
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            words[i] = *reinterpret_cast<const uint32_t*>(from + i * kLineBytes);
          }
#pragma unroll
          for (int part = 0; part < kTogether; ++part) {
#pragma unroll
            for (int i = 0; i < kCount; ++i) values[i] = unpack<T>(words[i], part);
            visit(line + part, values);
          }
        } else {
          const auto* from = reinterpret_cast<const uint4*>(tile.at(first + line, position));
          Run<T, kCount> run;
#pragma unroll
          for (int i = 0; i < run.kWords / 4; ++i) {
            const uint4 vector = from[i];
            memcpy(run.words + 4 * i, &vector, sizeof vector);
          }
          unpack(run, values);
          visit(line, values);
        }
      }
    }

    // Does the same for a transposed walk, but calls visit(line, run) with the values still packed.
    template <class Visit>
    OCTILE_DEVICE void for_each_packed(const Tile& tile, Visit&& visit) const {
      static_assert(kTransposed);
#pragma unroll 1
      for (int line = 0; line < kLength; line += kThreads / kRuns * kTogether) {
        const char* from = tile.at(position, first + line);
        Run<T, kCount> runs[kTogether];
#pragma unroll
        for (int i = 0; i < runs[0].kWords; ++i, from += kTogether * kLineBytes) {
          const uint32_t word = *reinterpret_cast<const uint32_t*>(from);
          if constexpr (kTogether == 1) {
            runs[0].words[i] = word;
          } else {
            const uint32_t next = *reinterpret_cast<const uint32_t*>(from + kLineBytes);
            runs[0].words[i] = __byte_perm(word, next, 0x5410);
            runs[1].words[i] = __byte_perm(word, next, 0x7632);
          }
        }
#pragma unroll
        for (int part = 0; part < kTogether; ++part) visit(line + part, runs[part]);
      }
    }
  };
};

}  // namespace octile::cast
