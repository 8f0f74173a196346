// The arithmetic of the casts. All of it is exact in float32; docs/numerics.md has the rules.
#pragma once

#include "octile/cast/run.cuh"
#include "octile/common/scales.hpp"

namespace octile::cast {

constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kNanBits = 0x7fc00000;
constexpr uint32_t kSmallestMxBits = 0x00400000;  // 2^-127

template <int kCount>
OCTILE_DEVICE float largest_magnitude(const float (&values)[kCount]) {
  float even = fabsf(values[0]), odd = fabsf(values[1]);
#pragma unroll
  for (int i = 2; i < kCount; i += 2) {
    even = max_or_nan(even, fabsf(values[i]));
    odd = max_or_nan(odd, fabsf(values[i + 1]));
  }
  return max_or_nan(even, odd);
}

// Returns the maximum over each aligned group of `lanes` lanes, a power of two up to kMostLanes.
template <int kMostLanes>
OCTILE_DEVICE float largest_among(float magnitude, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kMostLanes; distance *= 2) {
    const float other = __shfl_xor_sync(0xffffffff, magnitude, distance & (lanes - 1));
    magnitude = max_or_nan(magnitude, other);
  }
  return magnitude;
}

// These two are the steps of an IEEE reciprocal and division. The callers rule out overflow and
// underflow, which spares a test and a branch for each.
OCTILE_DEVICE float exact_reciprocal(float value) {
  const float rough = approximate_reciprocal(value);
  return __fmaf_rn(rough, __fmaf_rn(-value, rough, 1.0f), rough);
}

// Computes x / divisor by one correction of x * reciprocal. This order of signs keeps a negative
// zero.
OCTILE_DEVICE float corrected_quotient(float x, float divisor, float reciprocal) {
  const float quotient = __fmul_rn(x, reciprocal);
  return __fmaf_rn(-__fmaf_rn(quotient, divisor, -x), reciprocal, quotient);
}

OCTILE_DEVICE float amax_ratio(float largest, float amax) {
  const float divisor = fmaxf(amax, 1e-12f) / 256;  // so that its reciprocal is a normal number
  return corrected_quotient(largest / 256, divisor, exact_reciprocal(divisor));
}

// The default cast's factors for one block: e4m3 under the `amax` scaling.
struct E4m3Block {
  float ratio, scale;

  explicit OCTILE_DEVICE E4m3Block(float amax) {
    ratio =
        __float_as_uint(amax) < kInfinityBits ? amax_ratio(448, amax) : __uint_as_float(kNanBits);
    scale = exact_reciprocal(ratio);
  }
};

// Returns what a block's elements are multiplied by, and stores its scale if `stores`.
OCTILE_DEVICE float scale_block(const Scaling& s, float amax, char* scale, bool stores) {
  const bool finite = __float_as_uint(amax) < kInfinityBits;
  uint32_t ratio;
  if (s.mx) {
    const uint32_t bits = __float_as_uint(__fmul_rn(amax, s.factor));
    const int exponent = bits <= kSmallestMxBits ? 0 : (bits + s.carry) >> 23;
    const uint32_t byte = larger(exponent - s.largest_exponent, 0);
    ratio = (254 - byte) << 23;
    if (stores) global<uint8_t>(scale) = finite ? byte : kE8m0Nan;
  } else {
    ratio = __float_as_uint(amax_ratio(s.largest, amax)) & s.ratio_mask;
    const uint32_t inverse = __float_as_uint(exact_reciprocal(__uint_as_float(ratio)));
    if (stores) global<uint32_t>(scale) = finite ? inverse : kNanBits;
  }
  return __uint_as_float(finite ? ratio : kNanBits);
}

template <int kCount>
OCTILE_DEVICE Run<uint8_t, kCount> encode(const float (&v)[kCount], bool e5m2) {
  Run<uint8_t, kCount> run;
  if (e5m2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      run.words[i / 4] = encode_quad<true>(v[i], v[i + 1], v[i + 2], v[i + 3]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      run.words[i / 4] = encode_quad<false>(v[i], v[i + 1], v[i + 2], v[i + 3]);
    }
  }
  return run;
}

template <int kCount>
OCTILE_DEVICE void decode(const Run<uint8_t, kCount>& run, bool e5m2, float (&values)[kCount]) {
  Run<float16, kCount> halves;
#pragma unroll
  for (int i = 0; i < halves.kWords; ++i) {
    halves.words[i] = decode_pair(run.words[i / 2] >> (i % 2 * 16), e5m2);
  }
  unpack(halves, values);
}

// Divides so that rounding the results to T gives what an IEEE division would.
template <class T, int kCount>
OCTILE_DEVICE void divide(float (&values)[kCount], float amax) {
  // Quotients of 16-bit numbers lie too far from a float32 tie to need an exact reciprocal.
  if (sizeof(T) == 2 && amax >= 0x1p-100f && amax <= 0x1p100f) {
    const float reciprocal = approximate_reciprocal(amax);
#pragma unroll
    for (float& value : values) value = corrected_quotient(value, amax, reciprocal);
  } else {
#pragma unroll
    for (float& value : values) value = __fdiv_rn(value, amax);
  }
}

// For each value in two words of T, returns the larger magnitude with either sign. It keeps a NaN.
template <class T>
OCTILE_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, float16>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = __float_as_uint(max_or_nan(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
  }
  return a;
}

// Comparing 16-bit values in pairs also keeps the compiler from holding them all as float32.
template <class T, int kCount>
OCTILE_DEVICE float largest_packed(const Run<T, kCount>& run) {
  uint32_t largest = run.words[0];
#pragma unroll
  for (int i = 1; i < run.kWords; ++i) largest = larger_magnitudes<T>(largest, run.words[i]);
  return max_or_nan(fabsf(unpack<T>(largest, 0)), fabsf(unpack<T>(largest, 1)));
}

}  // namespace octile::cast
