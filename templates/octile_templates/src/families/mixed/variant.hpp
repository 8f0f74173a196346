// A mixed instance's kernels, as the generator describes them to the family.
#pragma once

namespace octile::mixed {

struct Kernels {
  const void* kernels[2][2];  // by whether the weight has zero points, and then by x's octile_dtype
  const void* cast_kernel;    // null unless they multiply e4m3
  int strips;                 // of each math warpgroup
  int loader_warps;
  int first_width, width_step;  // of the products; a tile's tokens take the narrowest that fits
  int mma_tokens;               // widths up to this one are multiplied by mma.sync
  int pending;                  // batches of WGMMAs that may still run while the next is decoded
  int carry_registers;

  int width_for(int tokens) const {
    int width = first_width;
    while (width < tokens) width += width < width_step ? width : width_step;
    return width;
  }
};

struct Variant : Kernels {
  int ctas_per_sm;
};

}  // namespace octile::mixed
