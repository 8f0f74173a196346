// Helpers for accessing bytes at any address in aligned vectors of 16 bytes.
#pragma once

#include <cstdint>

#include "octile/common/math.hpp"

namespace octile {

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

// Divides a span of memory into a body of aligned vectors, and the edges before and after it, whose
// elements are stored one by one. All counts are in bytes.
struct Pieces {
  int head, body, edges;  // the head is the edge before the body

  OCTILE_DEVICE Pieces(const char* first, int bytes)
      : head(smaller(-misalignment(first) & 15, bytes)),
        body((bytes - head) & ~15),
        edges(bytes - body) {}

  // Where a byte of the edges lies in the span.
  OCTILE_DEVICE int offset_of(int edge) const { return edge < head ? edge : edge + body; }
};

}  // namespace octile
