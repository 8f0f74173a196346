// The gated activations. The cast, the expert layer's kernels and the GEMM's epilogue all use
// these, and every operation rounds explicitly, so that all of them give the same bits.
#pragma once

#include <octile.h>

#include "octile/cast/numerics.cuh"

namespace octile::cast {

constexpr float kLog2E = 1.44269504f;

// g / (1 + exp(-g)), with the bits of PyTorch's CUDA kernel.
template <int kCount>
OCTILE_DEVICE void exact_silu(float (&gates)[kCount]) {
  const auto divided = [](float gate, float divisor) {
    return corrected_quotient(gate, divisor, exact_reciprocal(divisor));
  };
  if (largest_magnitude(gates) <= 64.0f) {
#pragma unroll
    for (float& gate : gates) gate = divided(gate, 1.0f + expf(-gate));
    return;
  }
  // Scaling both sides keeps a huge divisor's reciprocal a normal number.
#pragma unroll
  for (float& gate : gates) {
    const float divisor = 1.0f + expf(-gate), factor = gate < -32.0f ? 0x1p-64f : 1.0f;
    gate = isinf(divisor) ? gate * 0.0f : divided(gate * factor, divisor * factor);
  }
}

// value / (1 + 2^exponent), to about a part in a million.
OCTILE_DEVICE float times_sigmoid(float value, float exponent) {
  return __fmul_rn(value, approximate_reciprocal(__fadd_rn(1.0f, approximate_exp2(exponent))));
}

OCTILE_DEVICE float soft_limited(float value, float limit, float reciprocal) {
  return __fmul_rn(limit, tanhf(__fmul_rn(value, reciprocal)));
}

template <int kCount>
OCTILE_DEVICE void apply_gate_function(const octile_activation& a, float (&gates)[kCount]) {
  if (a.kind == OCTILE_SILU) {
    const float slope = __fmul_rn(a.alpha, -kLog2E);
#pragma unroll
    for (float& g : gates) g = times_sigmoid(g, __fmul_rn(g, slope));
  } else if (a.kind == OCTILE_GELU_TANH) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = kLinear * 0.044715f;
#pragma unroll
    for (float& g : gates) {
      g = times_sigmoid(g, __fmul_rn(g, __fmaf_rn(__fmul_rn(g, g), kCubic, kLinear)));
    }
  } else if (a.kind == OCTILE_GELU) {
#pragma unroll
    for (float& g : gates) {
      g = __fmul_rn(__fmul_rn(g, 0.5f), __fadd_rn(1.0f, erff(__fmul_rn(g, 0.707106781f))));
    }
  } else {
    const float reciprocal = exact_reciprocal(a.gate_soft_limit);
#pragma unroll
    for (float& g : gates) {
      g = times_sigmoid(soft_limited(g, a.gate_soft_limit, reciprocal), __fmul_rn(g, -kLog2E));
    }
  }
}

// Leaves f(gate) * (up + up_offset) in `gates`. The host has replaced an alpha of 0 by 1.
template <int kCount>
OCTILE_DEVICE void activate(const octile_activation& a, float (&gates)[kCount],
                            float (&ups)[kCount]) {
  if (OCTILE_UNLIKELY(a.limit > 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gates[i] = min_or_nan(gates[i], a.limit);
      ups[i] = max_or_nan(min_or_nan(ups[i], a.limit), -a.limit);
    }
  }
  if (OCTILE_UNLIKELY(a.up_soft_limit > 0)) {
    const float reciprocal = exact_reciprocal(a.up_soft_limit);
#pragma unroll
    for (float& up : ups) up = soft_limited(up, a.up_soft_limit, reciprocal);
  }
  if (OCTILE_UNLIKELY(a.up_offset != 0)) {
#pragma unroll
    for (float& up : ups) up = __fadd_rn(up, a.up_offset);
  }
  apply_gate_function(a, gates);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = __fmul_rn(gates[i], ups[i]);
}

}  // namespace octile::cast
