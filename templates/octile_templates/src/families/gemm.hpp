// The GEMM instances of this build, as the generator describes them to the dispatcher.
#pragma once

#include <octile.h>

#include <vector>

namespace octile {

// Bits of GemmInstance::granularities: rows per scale of a, then of b.
enum Granularity : unsigned { k1x1 = 1, k1x128 = 2, k128x1 = 4, k128x128 = 8 };

// Bits of GemmInstance::schedules.
enum ScheduleBit : unsigned {
  kDataParallel = 1u << OCTILE_DATA_PARALLEL,
  kSplitK = 1u << OCTILE_SPLIT_K,
  kStreamK = 1u << OCTILE_STREAM_K,
};

// The run-time settings of one launch, with nothing left to choose but a heuristic raster.
struct Settings {
  int schedule = OCTILE_DATA_PARALLEL;
  int splits = 1;
  int raster = OCTILE_RASTER_HEURISTIC;
  int swizzle = 1;
  int sm_count = 0;
};

// A kernel from CUTLASS's CollectiveBuilder. The dispatcher passes it checked dense arguments
// with no empty dimension, no bias and a bfloat16 output that meets `out_alignment`. Scales of
// 128-row blocks are contiguous along k. Scales of single rows are contiguous along the rows, with
// their address and other strides multiples of `scale_alignment`, or along k if that is 1.
struct CollectiveKernel {
  int out_alignment;    // elements that divide n, the output's strides and its address
  int scale_alignment;  // 4 or 1
  int64_t (*workspace_bytes)(const octile_gemm_args&, const Settings&);
  void (*launch)(const octile_gemm_args&, const Settings&);
};

namespace tuned {
struct Variant;
}

namespace gemv {
struct Variant;
}

struct GemmInstance {
  const char* name;
  int tile_m, tile_n;
  int cluster_m, cluster_n;
  unsigned granularities;
  unsigned schedules;
  int a_dtype;
  const tuned::Variant* tuned;  // one of these three is set
  const CollectiveKernel* collective;
  const gemv::Variant* gemv;
  bool recommended_for_layers = false;
};

const std::vector<GemmInstance>& gemm_instances();

}  // namespace octile
