// What the host tells a cast kernel.
//
// Kernels see a matrix as lines of positions: a line is a row of the tensor that streams, or a
// column if that tensor is column-major. A thread handles runs of neighbouring positions.
#pragma once

#include <octile.h>

#include "octile/common/divisor.hpp"

namespace octile::cast {

constexpr int kLargestBlock = 128;
constexpr int kTeamLanes = 8;  // the fewest lanes that shift a line together, in unaligned.cuh

// The shared memory in which that many lanes shift their runs.
OCTILE_HOST_DEVICE constexpr int slot_bytes(int run_bytes) { return kTeamLanes * run_bytes + 16; }

// One element of one matrix.
struct Place {
  uint32_t outer, batch;
  uint64_t line, position;

  OCTILE_HOST_DEVICE Place moved(uint32_t lines, uint32_t positions) const {
    return {outer, batch, line + lines, position + positions};
  }
  OCTILE_HOST_DEVICE Place transposed() const { return {outer, batch, position, line}; }
};

// The order of the tiles: CTAs go across a band of tiles, and then along it.
struct Raster {
  int line_shift, position_shift;  // log2 of a tile's extents
  Divisor band, tiles_along, bands, batch;

  OCTILE_HOST_DEVICE Place place_of(uint32_t cta) const {
    const uint32_t within = band.take(cta);
    const uint64_t along = tiles_along.take(cta);
    const uint64_t across = bands.take(cta) * band.value + within;
    const uint32_t matrix = batch.take(cta);
    return {cta, matrix, across << line_shift, along << position_shift};
  }
};

// Strides count bytes.
struct View {
  char* data;
  int64_t line_stride, step, batch_stride, outer_stride;
  const char* end;  // of its last element
};

// FP8 data and its scales, or normalized data and its maxima.
struct Blocks {
  View data, scale;
  int line_shift, position_shift;  // log2 of a block's extents
  bool transposed;                 // its lines are the input's positions
};

// How a block's largest magnitude becomes its scale.
struct Scaling {
  bool e5m2, mx;
  float largest;        // the largest value of the data's type
  uint32_t ratio_mask;  // for float32 scales: the bits of largest / amax that are kept
  float factor;         // an MX scale is exponent(bits(amax * factor) + carry) - largest_exponent
  uint32_t carry;
  int largest_exponent;
};

struct Params {
  Raster raster;
  int64_t lines, length;
  View x;
  Blocks blocks[2];
  int outputs;
  Scaling scaling;
  bool whole_runs;      // every run is full, contiguous and aligned
  bool shifts;          // the launch has shared memory to shift other runs in
  int shifted_steps;    // the runs that a thread then has in flight
  int lane_shift;       // streaming: 2^lane_shift threads share a line
  uint32_t first_wave;  // CTAs that may start before the previous kernel ends
  const int32_t* counts;
  bool plain_silu;  // SiLU without parameters, which is computed with PyTorch's bits
  octile_activation activation;
};

}  // namespace octile::cast
