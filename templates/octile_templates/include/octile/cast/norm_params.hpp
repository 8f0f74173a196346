// What the host tells the kernel that normalizes rows and casts them.
#pragma once

#include "octile/cast/params.hpp"

namespace octile::cast::norm {

constexpr int kRun = 16;               // a thread's neighbouring elements
constexpr int kSegment = 32 * kRun;    // a warp's neighbouring elements
constexpr int kChunk = 32 * kSegment;  // the most that a CTA holds of a row

struct Params {
  Divisor row_threads;  // 8, 16 or whole warps
  Divisor rows, batch;
  uint32_t cta_rows, all_rows, length;
  View x, weight, residual, data, scale;
  int weight_dtype, residual_dtype;
  uint32_t ratio_mask;  // as in Scaling
  float eps, inverse_length;
  bool releases_early;  // the next kernel may start before this one has waited
};

}  // namespace octile::cast::norm
