// Runs of a row in registers, and their bfloat16 terms.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/warp.cuh"
#include "octile/moe/router/params.hpp"

namespace octile::router {

using cast::bfloat16, cast::float16, cast::float32;

template <class T>
using Run = cast::Run<T, kRun>;

// Returns zeros unless `valid`.
template <class T>
OCTILE_DEVICE Run<T> load(const void* row, int column, bool valid) {
  const char* from = static_cast<const char*>(row) + int64_t{column} * int{sizeof(T)};
  Run<T> run = {};
#pragma unroll
  for (int i = 0; i < run.kWords; i += 4) {
    if (valid) load_words<4>(from + 4 * i, run.words + i);
  }
  return run;
}

template <class T>
OCTILE_DEVICE void store(char* row, int column, const Run<T>& run) {
#pragma unroll
  for (int i = 0; i < run.kWords; i += 4) {
    store_words<4>(row + column * sizeof(T) + 4 * i, run.words + i);
  }
}

OCTILE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Returns the values' leading 8 bits, and leaves the rest. Three such terms add up to any float.
OCTILE_DEVICE Run<bfloat16> take_term(float (&values)[kRun]) {
  Run<bfloat16> term;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    term.words[i / 2] =
        __byte_perm(__float_as_uint(values[i]), __float_as_uint(values[i + 1]), 0x7632);
  }
#pragma unroll
  for (float& value : values) value -= __uint_as_float(__float_as_uint(value) & 0xffff0000);
  return term;
}

// Writes an operand's terms. A CTA takes a row.
__global__ void __launch_bounds__(kTermsThreads)
    terms_kernel(const __grid_constant__ TermsParams p) {
  wait_for_previous_kernel();
  release_next_kernel();
  for (int column = threadIdx.x * kRun; column < p.hidden; column += blockDim.x * kRun) {
    float values[kRun];
    with_type(p.dtype, [&](auto type) {
      unpack(load<decltype(type)>(p.from.at(blockIdx.x), column, true), values);
    });
    for (int64_t term = 0; term < terms_of(p.dtype); ++term) {
      store(p.to + (term * p.rows + blockIdx.x) * p.hidden * 2, column, take_term(values));
    }
  }
}

}  // namespace octile::router
