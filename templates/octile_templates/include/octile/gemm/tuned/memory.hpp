// The layout of a CTA's shared memory: barriers and the work queue, each stage's scales, each
// stage's tiles (a, then b), and staging for the output.
#pragma once

#include "octile/common/math.hpp"

namespace octile::tuned {

constexpr int kMaxStages = 16;
constexpr int kControlBytes = 512;    // barriers and the work queue
constexpr int kTileAlignment = 1024;  // the period of the 128-byte swizzle
constexpr int kSmSharedBytes = 228 * 1024;
constexpr int kReservedBytes = 1024;  // the system adds this to each CTA's share

// How the generator divided a CTA's shared memory.
struct Memory {
  int stages;
  int staging_bytes;  // holds the output before its store, or split-K's partial sums
};

struct SharedLayout {
  int tiles_offset, staging_offset, bytes;
};

// `scale_bytes` and `tile_bytes` are the sizes of one stage.
constexpr SharedLayout shared_layout(const Memory& memory, int scale_bytes, int tile_bytes) {
  const int tiles = round_up(kControlBytes + memory.stages * scale_bytes, kTileAlignment);
  const int staging = tiles + memory.stages * tile_bytes;
  return {tiles, staging, staging + memory.staging_bytes};
}

}  // namespace octile::tuned
