// What the host hands to a tuned kernel, and what it knows about one.
#pragma once

#include <cuda.h>

#include "octile/common/scales.hpp"
#include "octile/gemm/tuned/memory.hpp"
#include "octile/gemm/tuned/schedule/schedule.hpp"

namespace octile::tuned {

constexpr int kMaxSplits = 8;   // the largest portable cluster
constexpr int kStripRows = 16;  // rows of accumulators in one warp

// Gated instances take an inner size that is a multiple of this.
constexpr int kGatedGranule = 64;

// An instance: a compiled kernel, and what a launch of it takes.
struct Variant {
  const void* kernel;
  const void* lean_kernel;  // if it has one; see lean/
  bool swapped;
  bool gated;    // its epilogue applies the activation and casts the result
  bool gathers;  // its loader takes a's rows from a list
  Format format;
  int math_warps;
  int store_row_bytes;  // width of a TMA store
  int scale_bytes;      // of one stage
  int stage_bytes;      // of its tiles
  int threads;
  int ctas_per_sm;      // that share its shared memory
  Memory whole, split;  // without and with split-K
};

// The first bytes of each row that the first wave loads, fetched into L2 while the kernel sets up.
struct L2Prefetch {
  static constexpr int kPieceBytes = 64;
  const char* data;
  int64_t row_stride;
  unsigned pieces, shift;  // pieces in all; a row has 2^shift
};

struct Operand {
  Scales scales;
  uint64_t cache_hint;
  L2Prefetch prefetch;
  Divisor box_rows;
  int edge_rows;  // of the last tile, if it has a map of its own
  bool batched;
  bool constant;  // may be loaded before the previous kernel ends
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
  bool scales_channels;  // b has one scale a row, which the epilogue applies; its stages hold 1
  bool packed;   // 16-bit and aligned, with no bias, and any channel scales in aligned pairs
  bool clipped;  // the tensor's end is the only limit on rows, so TMA may store partial strips
};

// Stream-K's workspace. A helper's warp sets its flag once its sums are written. A launch just
// before the GEMM clears the flags: a CTA could not tell a flag of this launch from an old one.
struct Partials {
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
  Partials partials;
};

// The gathering loader's source: row r of the operand is row `row_tokens[r]` of `data`.
struct GatheredRows {
  const int32_t* row_tokens;
  const char* data;
  uint32_t row_stride;  // all offsets from `data` fit 32 bits
  uint64_t cache_hint;
};

// What the gated epilogue applies, and where it writes: e4m3 [m, inner], with column-major scales.
struct GatedOutput {
  octile_activation activation;
  Floats bias;  // [groups, 2 * inner]
  uint8_t* data;
  float* scales;
  int inner, scale_pitch;
};

// The kernel's third parameter, for the expert layer's instances alone. It lies where reads are
// slow, and the compiler moves them out of branches that are never taken.
struct Fusion {
  GatheredRows gather;
  GatedOutput gate;
};

// Parameters start 528 bytes into the constant bank. A read past its first 1024 costs 0.3 us.
static_assert(sizeof(Params) <= 1024 - 528);

}  // namespace octile::tuned
