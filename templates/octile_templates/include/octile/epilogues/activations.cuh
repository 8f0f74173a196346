// The activations and their derivatives. The cast, the expert layer's kernels and the GEMM's
// epilogue all use these. Every forward operation rounds explicitly, so all give the same bits.
#pragma once

#include <octile.h>

#include "octile/cast/numerics.cuh"

namespace octile::activations {

constexpr float kLog2E = 1.44269504f;

// Computes value / (1 + 2^exponent), to about a part in a million.
OCTILE_DEVICE float times_sigmoid(float value, float exponent) {
  return __fmul_rn(value, approximate_reciprocal(__fadd_rn(1.0f, approximate_exp2(exponent))));
}

OCTILE_DEVICE float sigmoid(float x) { return times_sigmoid(1.0f, x * -kLog2E); }

OCTILE_DEVICE float soft_limited(float value, float limit, float reciprocal) {
  return __fmul_rn(limit, tanhf(__fmul_rn(value, reciprocal)));
}

// A function's value and its slope at one point.
struct Derived {
  float value, slope;
};

// Each struct below is one function of the gate: `apply` serves inference and `derive` training.

struct Silu {
  static constexpr bool kHasSoftLimits = false;
  float alpha;  // the host has replaced 0 by 1

  OCTILE_DEVICE float apply(float g) const {
    return times_sigmoid(g, __fmul_rn(g, __fmul_rn(alpha, -kLog2E)));
  }
  OCTILE_DEVICE Derived derive(float g) const {
    const float s = sigmoid(alpha * g);
    return {g * s, s + alpha * (g * s) * (1 - s)};
  }
};

// This uses that (1 + tanh(u)) / 2 is sigmoid(2u).
struct GeluTanh {
  static constexpr bool kHasSoftLimits = false;

  OCTILE_DEVICE float apply(float g) const {
    constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = kLinear * 0.044715f;
    return times_sigmoid(g, __fmul_rn(g, __fmaf_rn(__fmul_rn(g, g), kCubic, kLinear)));
  }
  OCTILE_DEVICE Derived derive(float g) const {
    constexpr float kLinear = 2 * 0.797884561f, kCubic = kLinear * 0.044715f;
    const float s = sigmoid(g * (kLinear + kCubic * g * g));
    return {g * s, s + g * s * (1 - s) * (kLinear + 3 * kCubic * g * g)};
  }
};

struct Gelu {
  static constexpr bool kHasSoftLimits = false;

  OCTILE_DEVICE float apply(float g) const {
    return __fmul_rn(__fmul_rn(g, 0.5f), __fadd_rn(1.0f, erff(__fmul_rn(g, 0.707106781f))));
  }
  OCTILE_DEVICE Derived derive(float g) const {
    const float below = 0.5f * (1 + erff(g * 0.707106781f));
    return {g * below, below + g * 0.398942280f * __expf(-0.5f * g * g)};
  }
};

struct Situ {
  static constexpr bool kHasSoftLimits = true;
  float limit, reciprocal = cast::exact_reciprocal(limit);

  OCTILE_DEVICE float apply(float g) const {
    return times_sigmoid(soft_limited(g, limit, reciprocal), __fmul_rn(g, -kLog2E));
  }
  OCTILE_DEVICE Derived derive(float g) const {
    const float t = tanhf(__fdividef(g, limit)), s = sigmoid(g);
    const float value = limit * t * s;
    return {value, (1 - t * t) * s + value * (1 - s)};
  }
};

struct Relu2 {
  static constexpr bool kHasSoftLimits = false;

  OCTILE_DEVICE float apply(float g) const {
    const float positive = max_or_nan(g, 0);
    return __fmul_rn(positive, positive);
  }
  OCTILE_DEVICE Derived derive(float g) const { return {apply(g), 2 * max_or_nan(g, 0)}; }
};

// Calls `body` with the function that `a.kind` names.
template <class Body>
OCTILE_DEVICE void with_gate_function(const octile_activation& a, Body&& body) {
  if (a.kind == OCTILE_SILU) {
    body(Silu{a.alpha});
  } else if (a.kind == OCTILE_GELU_TANH) {
    body(GeluTanh{});
  } else if (a.kind == OCTILE_GELU) {
    body(Gelu{});
  } else if (a.kind == OCTILE_RELU2) {
    body(Relu2{});
  } else {
    body(Situ{a.gate_soft_limit});
  }
}

// Leaves f(gate) * (up + up_offset) in `gates`. Where the activation is ungated, the caller passes
// zeros as `ups`, and the host has set up_offset to 1.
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
    const float reciprocal = cast::exact_reciprocal(a.up_soft_limit);
#pragma unroll
    for (float& up : ups) up = soft_limited(up, a.up_soft_limit, reciprocal);
  }
  if (OCTILE_UNLIKELY(a.up_offset != 0)) {
#pragma unroll
    for (float& up : ups) up = __fadd_rn(up, a.up_offset);
  }
  with_gate_function(a, [&](const auto& function) {
#pragma unroll
    for (float& gate : gates) gate = function.apply(gate);
  });
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = __fmul_rn(gates[i], ups[i]);
}

// The factor that `activate` makes of a clamped `up`, and its slope.
template <class Function>
OCTILE_DEVICE Derived derive_up(const octile_activation& a, float up) {
  if (!Function::kHasSoftLimits || a.up_soft_limit == 0) return {up + a.up_offset, 1};
  const float t = tanhf(__fdividef(up, a.up_soft_limit));
  return {a.up_soft_limit * t + a.up_offset, 1 - t * t};
}

// Computes g / (1 + exp(-g)) with the same bits as PyTorch's CUDA kernel.
template <int kCount>
OCTILE_DEVICE void exact_silu(float (&gates)[kCount]) {
  const auto divided = [](float gate, float divisor) {
    return cast::corrected_quotient(gate, divisor, cast::exact_reciprocal(divisor));
  };
  if (cast::largest_magnitude(gates) <= 64.0f) {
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

}  // namespace octile::activations
