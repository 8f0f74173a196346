// Arrays whose floating-point type is a run-time value.
#pragma once

#include <octile.h>

#include "octile/common/math.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace octile {

struct Floats {
  const void* data;  // may be null
  int dtype;         // bfloat16, float16 or float32
};

#ifdef __CUDACC__
// Calls `body` with a value of the type that `dtype` names. Tests for equality would become a jump
// table, and reading it would miss the constant cache.
template <class Body>
OCTILE_DEVICE void with_type(int dtype, Body&& body) {
  if (dtype < OCTILE_FLOAT16) {
    body(__nv_bfloat16());
  } else if (dtype < OCTILE_FLOAT32) {
    body(__half());
  } else {
    body(float());
  }
}

OCTILE_DEVICE float value_at(const Floats& floats, int64_t index) {
  float value;
  with_type(floats.dtype, [&](auto type) {
    value = static_cast<float>(static_cast<const decltype(type)*>(floats.data)[index]);
  });
  return value;
}

OCTILE_DEVICE const char* address_of(const Floats& floats, int64_t index) {
  return static_cast<const char*>(floats.data) + index * (floats.dtype == OCTILE_FLOAT32 ? 4 : 2);
}

// Writes one element of a matrix, or adds to it.
OCTILE_DEVICE void store_output(const octile_output& out, int64_t row, int column, float value) {
  with_type(out.dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(out.data) + row * out.row_stride + column;
    *to = out.accumulate ? value + static_cast<float>(*to) : value;
  });
}
#endif

}  // namespace octile
