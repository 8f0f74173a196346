// What the host tells the casts that train experts. Each CTA takes a tile of 128 sorted rows.
#pragma once

#include <octile.h>

#include "octile/common/divisor.hpp"
#include "octile/common/floats.hpp"

namespace octile::train {

constexpr int kTile = 128;
constexpr int kGatherThreads = 256, kGradientThreads = 512;
constexpr int kGradientTiles = 3;  // the gate's gradient, up's, and the activation

constexpr int tile_bytes(int element_bytes) { return kTile * kTile * element_bytes + kTile; }

struct SortedChoices {
  const int64_t* row_choices;
  int rows, choices;
  Divisor column_tiles;
};

struct GatherParams {
  SortedChoices sorted;
  Divisor top_k;
  const char* x;
  int64_t x_row_stride;  // in bytes
  int cols;
  octile_both_casts out;
};

struct GradientParams {
  SortedChoices sorted;
  const void *gate_up, *gradient;
  Floats weights;
  int inner;
  octile_activation activation;
  octile_both_casts gate_up_gradient, weighted;
  float* weight_gradients;
};

// The generator defines these kernels in every build.
extern const void* const kGatherKernels[3];  // by x's octile_dtype
extern const void* const kGradientKernel;

}  // namespace octile::train
