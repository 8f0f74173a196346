// Accesses of 16 bytes for lines that don't start on 16 bytes, as in a matrix of an odd size. They
// shift the bytes in registers, so that memory still sees whole, aligned vectors.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/warp.cuh"

namespace octile::cast {

OCTILE_DEVICE int misalignment(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % 16;
}

// The 16 bytes that start `bytes` into `low`, from 0 to 15, and go on in `high`.
OCTILE_DEVICE uint4 bytes_from(const uint4& low, const uint4& high, int bytes) {
  uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
  const auto word = [&](int i) { return __funnelshift_r(w[i], w[i + 1], 8 * bytes); };
  return {word(0), word(1), word(2), word(3)};
}

// Loads kVectors x 16 bytes from any address. It also reads up to 15 bytes before them and 16
// after.
template <int kVectors>
OCTILE_DEVICE void load_unaligned(const char* from, uint32_t* words) {
  const int bytes = misalignment(from);
  uint4 vectors[kVectors + 1];
#pragma unroll
  for (int i = 0; i <= kVectors; ++i)
    vectors[i] = global<uint4>(const_cast<char*>(from) - bytes + 16 * i);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint4 vector = bytes_from(vectors[i], vectors[i + 1], bytes);
    memcpy(words + 4 * i, &vector, sizeof vector);
  }
}

// Whether `load_unaligned` may load `count` elements at this position, without leaving their line.
template <class T>
OCTILE_DEVICE bool has_margins(const View& view, uint64_t position, int count, int64_t length) {
  constexpr int kMargin = 16 / sizeof(T);
  return view.step == sizeof(T) && position >= kMargin && position + count + kMargin <= length;
}

// Each eight lanes store 128 bytes, 16 a lane, that start at any address. All lanes call this.
OCTILE_DEVICE void store_unaligned(char* to, const uint32_t (&words)[4], bool stores) {
  constexpr int kLanes = 8;
  const int lane = lane_index() % kLanes, bytes = misalignment(to);
  const auto of_lane = [](const uint4& v, int source) {
    const auto word = [&](uint32_t own) { return __shfl_sync(kAllLanes, own, source, kLanes); };
    return uint4{word(v.x), word(v.y), word(v.z), word(v.w)};
  };
  const uint4 own = {words[0], words[1], words[2], words[3]};
  // A lane stores the aligned vector in which its run ends, and that has the next lane's start.
  const int skipped = -bytes & 15;
  const uint4 aligned = bytes_from(own, of_lane(own, (lane + 1) % kLanes), skipped);
  if (stores && lane < kLanes - 1) global<uint4>(to + skipped) = aligned;
  // The last lane's vector has the last bytes and then the first ones. Each lane stores two.
  const uint4 ends = of_lane(aligned, kLanes - 1);
  const uint32_t word = lane & 4 ? (lane & 2 ? ends.w : ends.z) : (lane & 2 ? ends.y : ends.x);
  char* const start = to - 16 * lane;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int offset = (16 * (kLanes - 1) + skipped + 2 * lane + i) % (16 * kLanes);
    if (stores) global<uint8_t>(start + offset) = word >> 8 * (lane % 2 * 2 + i);
  }
}

// Whether a warp's runs of T need `store_unaligned`, and can take it. Whole warps call this, and
// each eight lanes must hold neighbouring runs of one line.
template <class T, int kCount>
OCTILE_DEVICE bool needs_shifting(const Cursor& cursor, const Inside<kCount>& inside) {
  if constexpr (sizeof(T) * kCount != 16) return false;
  const bool is_aligned = (misalignment(cursor.first) | cursor.line_stride % 16) == 0;
  return __all_sync(kAllLanes, cursor.step == sizeof(T) && inside.elements == kCount) &&
         __any_sync(kAllLanes, !is_aligned);
}

// As store_run. `shifts` is false, or what `needs_shifting` gave.
template <bool kWhole, class T, int kCount>
OCTILE_DEVICE void store_any_run(const Cursor& cursor, const Inside<kCount>& inside, int line,
                                 const Run<T, kCount>& run, bool shifts) {
  if constexpr (!kWhole && sizeof run == 16) {
    if (shifts) return store_unaligned(cursor.at(line), run.words, inside.has(line));
  }
  store_run<kWhole>(cursor, inside, line, run);
}

}  // namespace octile::cast
