// What a collective kernel is given. It stands apart from octile.h, so that a change of the
// interface does not recompile these kernels, the slowest to compile.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace octile::collective {

struct Operand {
  const void* data;
  int64_t row_stride, batch_stride;
  const float* scale;
  int scale_pitch;  // the stride of whichever dimension is not contiguous
  int scale_batch_stride;
};

enum class Decomposition { kDataParallel, kSplitK, kStreamK };
enum class Raster { kHeuristic, kAlongM, kAlongN };

struct Problem {
  int m, n, k, batch;
  Operand a, b;
  void* out;
  int64_t out_row_stride, out_batch_stride;
  bool accumulate;
  Decomposition decomposition;
  int splits;
  Raster raster;
  int swizzle;
  int sm_count;
  void* workspace;
  cudaStream_t stream;
};

struct Kernel {
  int tile_m, tile_n, cluster_size;
  int scale_alignment;
  bool splits_k;
  int64_t (*workspace_bytes)(const Problem&);
  cudaError_t (*launch)(const Problem&);
};

}  // namespace octile::collective
