// A streaming instance's kernels, as the generator describes them to the family.
#pragma once

namespace octile::streaming {

struct Kernels {
  const void* kernels[2][2];  // by whether the weight has zero points, and then by x's octile_dtype
  int tile_rows;
  int depth;           // the chunks that a warp has in flight
  int resident_warps;  // those that an SM's registers hold
};

struct Variant : Kernels {
  int warps;  // the most that a CTA has
};

struct LinearVariant {
  Variant plain, activating;
};

struct LayerVariant {
  int format;  // an index into kFormats
  Variant gate_up, down;
};

}  // namespace octile::streaming
