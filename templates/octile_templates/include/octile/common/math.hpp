// Integer helpers for host and device code.
#pragma once

#ifdef __CUDACC__
#define OCTILE_HOST_DEVICE __host__ __device__ __forceinline__
#define OCTILE_DEVICE __device__ __forceinline__
#else
#define OCTILE_HOST_DEVICE inline
#endif

#define OCTILE_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

namespace octile {

template <class T, class U>
OCTILE_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
OCTILE_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
OCTILE_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
OCTILE_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
OCTILE_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

}  // namespace octile
