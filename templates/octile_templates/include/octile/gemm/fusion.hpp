// The arguments of the steps that a GEMM can take over from the kernels around it.
#pragma once

#include "octile/common/floats.hpp"

namespace octile {

// The gathering loader's source: row r of the operand is row `row_tokens[r]` of `data`.
struct GatheredRows {
  const int32_t* row_tokens;
  const char* data;
  uint32_t row_stride;  // all offsets from `data` fit 32 bits
  uint64_t cache_hint;
};

// The activation that an epilogue applies, and its output: e4m3 [m, inner] with column-major
// scales.
struct GatedOutput {
  octile_activation activation;
  Floats bias;  // [groups, 2 * inner]
  uint8_t* data;
  float* scales;
  int inner, scale_pitch;
};

// This is a kernel parameter of its own. It lies past the constant bank's first kilobyte, where
// reads are slow, and the compiler would hoist them out of branches that are never taken.
struct Fusion {
  GatheredRows gather;
  GatedOutput gate;
};

}  // namespace octile
