// What the host hands to a tuned kernel, and what it knows about one.
#pragma once

#include <cuda.h>

#include "octile/common/scales.hpp"
#include "octile/gemm/fusion.hpp"
#include "octile/gemm/tuned/memory.hpp"
#include "octile/gemm/tuned/schedule/schedule.hpp"

namespace octile::tuned {

constexpr int kMaxSplits = 8;   // the largest portable cluster
constexpr int kStripRows = 16;  // rows of accumulators in one warp

// Describes a compiled instance to the host, which needs these figures to launch it.
struct Variant {
  const void* kernel;
  const void* lean_kernel;  // null unless it has a lean twin; see lean/
  bool swapped;
  int math_warps;
  int store_row_bytes;  // the width of a TMA store
  int scale_bytes;      // the size of one stage's scales
  int stage_bytes;      // the size of one stage's tiles
  int threads;
  int ctas_per_sm;      // the CTAs that divide an SM's shared memory
  Memory whole, split;  // the division of shared memory without and with split-K
};

// The first bytes of each row that the first wave loads, fetched into L2 while the kernel sets up.
struct L2Prefetch {
  static constexpr int kPieceBytes = 64;
  const char* data;
  int64_t row_stride;
  unsigned pieces, shift;  // the pieces of all rows; each row has 2^shift
};

struct Operand {
  Scales scales;
  uint64_t cache_hint;
  L2Prefetch prefetch;
  Divisor box_rows;
  int edge_rows;  // the rows of the last tile, if it is short and has a tensor map of its own
  bool batched;
  bool constant;  // the operand may be loaded before the previous kernel ends
};

struct Output {
  void* data;
  int64_t row_stride, batch_stride;
  const void* bias;
  uint64_t cache_hint;
  int dtype, bias_dtype;
  bool accumulate;
  bool aligned;  // rows start and end on 16 bytes
  bool batched;
  bool scales_channels;  // b has one scale a row, which the epilogue applies; the stages hold 1
  bool packed;   // the fast store applies: 16 bits, aligned, no bias, and contiguous channel scales
  bool clipped;  // the tensor's end is the only limit on rows, so TMA may store partial strips
};

// Stream-K's workspace. A helper's warp sets its flag once its sums are written. A launch just
// before the GEMM clears the flags: a CTA could not tell a flag of this launch from an old one.
struct StreamKWorkspace {
  uint32_t* flags;
  float* sums;
};

// TMA fills rows past a tensor's end several times more slowly than it loads real ones. So a short
// last tile comes in a box of its exact size, and the rest of its stage holds leftovers.
struct OperandMaps {
  CUtensorMap whole, edge;
};

// The kernel's second parameter: its TMA descriptors.
struct Maps {
  OperandMaps a, b;
  CUtensorMap out;  // valid if the output is aligned
};

// The kernel's first parameter.
struct Params {
  int n;
  int stages;
  int tiles_offset, staging_offset;  // in shared memory
  int staging_slots;                 // per warp
  bool releases_late;                // the next kernel starts only as this one ends
  Schedule schedule;
  Operand a, b;
  Output out;
  StreamKWorkspace stream_k;
};

// Parameters start 528 bytes into the constant bank. A read past its first 1024 costs 0.3 us.
static_assert(sizeof(Params) <= 1024 - 528);

}  // namespace octile::tuned
