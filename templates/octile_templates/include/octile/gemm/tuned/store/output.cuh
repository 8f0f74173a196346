// Stores from registers, for any output type, alignment and orientation.
#pragma once

#include "octile/common/floats.hpp"
#include "octile/gemm/tuned/config.cuh"
#include "octile/gemm/tuned/ptx.cuh"

namespace octile::tuned {

template <class T>
OCTILE_DEVICE uint32_t pack(const float* pair) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 packed = __floats2half2_rn(pair[0], pair[1]);
    return reinterpret_cast<const uint32_t&>(packed);
  } else {
    const __nv_bfloat162 packed = __floats2bfloat162_rn(pair[0], pair[1]);
    return reinterpret_cast<const uint32_t&>(packed);
  }
}

OCTILE_DEVICE float bias_at(const Params& p, int n) {
  return n < p.n ? value_at({p.out.bias, p.out.bias_dtype}, n) : 0;
}

// The tile's first element.
template <class T>
OCTILE_DEVICE T* tile_origin(const Output& out, const Work& work) {
  return static_cast<T*>(out.data) + work.batch * out.batch_stride + work.m * out.row_stride +
         work.n;
}

template <class T>
OCTILE_DEVICE void store_value(const Output& out, T* address, float value) {
  *address = static_cast<T>(out.accumulate ? value + static_cast<float>(*address) : value);
}

// Stores a thread's four values of the 16 x 8 block at WGMMA's (row, column) in the tile.
template <class C, class T>
OCTILE_DEVICE void store_quad(const Params& p, const Work& work, int row, int column,
                              const float* values) {
  row += lane_index() / 4;
  column += lane_index() % 4 * 2;
  T* origin = tile_origin<T>(p.out, work);
  if constexpr (!C::kSwapped && sizeof(T) == 2) {
    if (p.out.aligned && !p.out.accumulate) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_word_if(row + 8 * half < work.rows && work.n + column < p.n,
                      origin + (row + 8 * half) * p.out.row_stride + column,
                      pack<T>(values + 2 * half));
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int m = C::kSwapped ? column + i % 2 : row + i / 2 * 8;
    const int n = C::kSwapped ? row + i / 2 * 8 : column + i % 2;
    if (m < work.rows && work.n + n < p.n) {
      store_value(p.out, origin + m * p.out.row_stride + n, values[i]);
    }
  }
}

}  // namespace octile::tuned
