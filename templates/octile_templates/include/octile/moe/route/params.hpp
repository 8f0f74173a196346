// What the host tells the kernels around an expert layer's GEMMs.
//
// A choice is one (token, slot) of the router's output. Sorting by expert gives each a row.
#pragma once

#include <octile.h>

#include "octile/common/divisor.hpp"
#include "octile/common/floats.hpp"

namespace octile::route {

constexpr int kRun = 16;     // neighbouring elements that a thread casts together
constexpr int kBlock = 128;  // elements that share a scale
constexpr int kRunsPerBlock = kBlock / kRun;
constexpr int kMostThreads = 1024;  // threads in a CTA that sorts
constexpr int kCombineThreads = 256, kCombineRun = 8;
constexpr int kActivateThreads = 256;

struct Choices {
  const void* ids;
  const int32_t* expert_map;  // may be null
  bool wide;                  // the ids are int64
  int all_experts;            // ids from here on are dropped
  int experts;                // mapped ids from here on are dropped too
  int count;
  Divisor top_k;
};

// A sorting CTA keeps three counters for each expert.
constexpr int sorter_bytes(int experts) { return 3 * experts * sizeof(int); }

// The layer's input, in high precision or already cast.
struct Input {
  const char* data;
  int64_t row_stride;  // in bytes
  const float* scale;
  int64_t scale_row_stride, scale_k_stride;
  int dtype, length;
  Divisor runs;  // the runs in a token, rounded up to whole blocks
};

// The first GEMM's bfloat16 result, the gate's columns first, and what turns it into the second's
// operand.
struct GateUp {
  void* data;
  int inner, columns;  // `columns` counts those of up too, if there are any
  Divisor runs;        // the runs in a row of the activation, rounded up to whole blocks
  Floats bias;
  octile_activation activation;
  bool is_plain;  // SiLU with no limit, offset or bias
};

// An FP8 operand in the workspace, with packed rows.
struct CastRows {
  uint8_t* data;
  float* scale;
  int scale_row_stride, scale_k_stride;
};

// The sorted choices. The GEMMs walk a list of only the experts that have rows.
struct SortedRows {
  int32_t* rows;  // one for each choice, or -1 if it is dropped
  int32_t *row_tokens, *row_experts;
  int32_t *ends, *group_experts;  // the list, padded with empty groups
  int32_t* tile_counters;         // one for each GEMM
  int groups;
  float* row_weights;  // null, or gets each row's weight for the input
};

// The first rows of some chosen experts' weights, which are fetched into L2 during the sort.
struct WeightPrefetch {
  const char* data;
  int64_t batch_stride;
  int choices;
  Divisor pieces;  // the 64-byte pieces to fetch for each choice
};

struct PermuteParams {
  Choices choices;
  SortedRows sorted;
  Input x;
  Floats input_weights;  // if set, these multiply each row's scales, or go to `row_weights`
  CastRows out;
  WeightPrefetch prefetch;
  int tokens;
  int sorters, sorter_tokens;  // the first CTAs each sort the choices of this many tokens
  int casters;  // the next CTAs cast each token once; if 0, the sorters cast and scatter theirs
  bool scatters;
};

struct ActivateParams {
  GateUp gate_up;
  SortedRows sorted;
  CastRows out;
};

struct RouteParams {
  Choices choices;
  int layout, alignment, capacity;
  bool shares_repeats;
  int sorter_tokens, padded_rows;
  int32_t* groups;
  int64_t *rows, *row_tokens;
};

struct CombineParams {
  const char* y;
  int64_t y_row_stride;  // in bytes
  int y_rows, top_k, cols;
  const void* rows;
  bool wide_rows;
  bool routing_is_ready;  // rows and weights were written before the previous kernel started
  bool whole_runs;        // y's runs are full and aligned
  Floats weights;         // all 1 if unset
  Floats bias;            // [experts, cols], if set
  const int32_t* row_experts;
  octile_output out;
  Divisor slabs;  // a warp takes one slab of a token's columns
  unsigned warps;
  bool discards;  // y is scratch in whole cache lines, so L2 needn't write it back
};

// The generator defines these kernels in every build.
extern const void* const kRouteKernel;
extern const void* const kPermuteKernel;
extern const void* const kActivateKernel;
extern const void* const kCombineKernels[3];  // by y's octile_dtype

}  // namespace octile::route
