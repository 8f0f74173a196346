// What the host hands to a tuned kernel, and what it knows about one.
#pragma once

#include <cuda.h>

#include "octile/tuned/schedule/schedule.hpp"

namespace octile::tuned {

constexpr int kMaxStages = 16;
constexpr int kMaxSplits = 8;       // the largest portable cluster
constexpr int kControlBytes = 512;  // barriers and the work queue, at the start of shared memory
constexpr int kStripRows = 16;      // rows of accumulators in one warp

// How a CTA's shared memory is divided.
struct Memory {
  int stages;
  int staging_bytes;  // for the output on its way out, or for the cluster's partial sums
};

// An instance: a compiled kernel, and what a launch of it takes.
struct Variant {
  const void* kernel;
  bool swapped;
  int math_warps;
  int store_row_bytes;  // width of a TMA store
  int scale_bytes;      // of one stage
  int resident;         // CTAs on one SM
  Memory whole, split;  // without and with split-K
};

struct Scales {
  const float* data;
  int64_t row_stride, k_stride, batch_stride;
  int shift;  // log2 of the rows that share a scale
  bool bulk;  // one K block's scales are contiguous and 16-byte aligned
};

// The start of the rows that the first wave loads. It is fetched into L2 while the kernel sets up.
struct Lead {
  static constexpr int kPieceBytes = 64;
  const char* data;
  int64_t row_stride;
  unsigned pieces, shift;  // a row has 2^shift of them
};

struct Operand {
  Scales scales;
  uint64_t cache_hint;
  Lead lead;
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
  bool packed;   // 16-bit and aligned, and nothing is added to the sums
  bool clipped;  // the tensor's end is the only limit on rows, so TMA may store partial strips
};

// Stream-K's workspace. A flag is raised by storing `ticket`, a random number, and lowered by its
// reader: so the workspace needs no clearing, and a captured launch can be replayed.
struct Partials {
  uint64_t* flags;
  float* sums;
  uint64_t ticket;
};

// TMA fills rows past a tensor's end several times more slowly than it loads real ones. So a short
// last tile comes in a box of its exact size, and the rest of its stage holds leftovers.
struct OperandMaps {
  CUtensorMap whole, edge;
};

// The kernel's second parameter.
struct Maps {
  OperandMaps a, b;
  CUtensorMap out;  // valid if the output is aligned
};

// The first.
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

// Parameters start 528 bytes into the constant bank. A read past its first 1024 costs 0.3 us.
static_assert(sizeof(Params) <= 1024 - 528);

}  // namespace octile::tuned
