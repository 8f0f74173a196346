// What the host tells the casts that train experts. Each CTA takes a tile of 128 sorted rows.
#pragma once

#include <octile.h>

#include "octile/common/divisor.hpp"
#include "octile/common/floats.hpp"

namespace octile::train {

constexpr int kTile = 128;
constexpr int kCastThreads = 256, kGradientThreads = 2 * kCastThreads;
constexpr int kGradientTiles = 3;  // the gate's gradient, up's, and the activation
constexpr int kBiasThreads = 256, kBiasRows = 32, kBiasColumns = 256;  // of a CTA, at a time

constexpr int tile_bytes(int element_bytes) { return kTile * kTile * element_bytes + kTile; }

// CTAs go across a band of column tiles, then down all rows, and then to the next band.
struct SortedChoices {
  const int64_t* row_choices;
  int rows, choices;
  Divisor band, row_tiles;
};

struct GatherParams {
  SortedChoices sorted;
  Divisor top_k;
  const char* x;
  int64_t x_row_stride;  // in bytes
  int cols;
  bool by_choice;
  octile_both_casts out;
  Floats weights;
  float* column_sums;
};

struct GradientParams {
  SortedChoices sorted;
  const void *gate_up, *gradient;
  Floats weights;
  int inner, width;  // the columns of `gradient` and of `gate_up`
  // A CTA usually takes the same 128 columns of the gate and of up. Where up starts inside a block
  // of the cast, or there is no up, it takes one block of `width` instead.
  bool takes_both;
  octile_activation activation;
  octile_both_casts gate_up_gradient, weighted;
  float *weight_gradients, *column_sums;
};

struct BiasParams {
  const int32_t* row_groups;
  const float* bias;
  char* y;
  int rows, cols, groups;
};

// The generator defines these kernels in every build.
extern const void* const kGatherKernels[3];  // by x's octile_dtype
extern const void* const kBiasKernels[3];    // by y's
extern const void* const kGradientKernel;

}  // namespace octile::train
