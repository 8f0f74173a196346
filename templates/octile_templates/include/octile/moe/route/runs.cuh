// Casts of the layer's two GEMM operands, a run at a time. Eight neighbouring lanes hold a block,
// so whole warps call these, with `valid` false where there is no run.
#pragma once

#include "octile/epilogues/activations.cuh"
#include "octile/moe/route/params.hpp"

namespace octile::route {

using Bytes = cast::Run<uint8_t, kRun>;

struct CastRun {
  Bytes bytes;
  float scale;
};

// Returns zeros unless `valid`.
template <class T>
OCTILE_DEVICE cast::Run<T, kRun> load_aligned(const void* from, bool valid) {
  cast::Run<T, kRun> run = {};
#pragma unroll
  for (int i = 0; i < run.kWords; i += 4) {
    if (valid) load_words<4>(static_cast<const char*>(from) + 4 * i, run.words + i);
  }
  return run;
}

OCTILE_DEVICE CastRun cast_values(float (&values)[kRun]) {
  const cast::E4m3Block block(
      cast::largest_among<kRunsPerBlock>(cast::largest_magnitude(values), kRunsPerBlock));
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, block.ratio);
  return {cast::encode(values, false), block.scale};
}

// Loading is separate from casting, so that several runs can be in flight. T is uint8_t for FP8.
template <class T>
struct InputRun {
  cast::Run<T, kRun> elements;
  float scale;

  InputRun() = default;
  OCTILE_DEVICE InputRun(const Input& x, int token, int run, bool valid)
      : elements(load_aligned<T>(x.data + token * x.row_stride + run * kRun * sizeof(T),
                                 valid && run * kRun < x.length)) {
    if constexpr (sizeof(T) == 1) {
      scale =
          valid ? x.scale[token * x.scale_row_stride + run / kRunsPerBlock * x.scale_k_stride] : 0;
    }
  }

  OCTILE_DEVICE CastRun to_fp8() const {
    if constexpr (sizeof(T) == 1) {
      return {elements, scale};
    } else {
      float values[kRun];
      cast::unpack(elements, values);
      return cast_values(values);
    }
  }
};

// Calls `visit(token, run, cast)` for the input's runs from `first` up to `end`, counted through
// all tokens. Threads take runs in turn, `stride` apart.
template <class Visit>
OCTILE_DEVICE void cast_input(const Input& x, unsigned first, unsigned end, unsigned stride,
                              Visit visit) {
  const auto cast_as = [&](auto type) {
    constexpr int kInFlight = sizeof(type) == 4 ? 1 : 2;
    for (unsigned index = first; index - threadIdx.x % 32 < end; index += kInFlight * stride) {
      InputRun<decltype(type)> loaded[kInFlight];
      uint32_t tokens[kInFlight], runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        runs[i] = x.runs.take(tokens[i] = index + i * stride);
        loaded[i] = {x, int(tokens[i]), int(runs[i]), index + i * stride < end};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (index + i * stride - threadIdx.x % 32 >= end) break;
        const CastRun result = loaded[i].to_fp8();
        if (index + i * stride < end) visit(tokens[i], runs[i], result);
      }
    }
  };
  if (x.dtype > OCTILE_FLOAT32) return cast_as(uint8_t());
  with_type(x.dtype, cast_as);
}

template <int kCount>
OCTILE_DEVICE void add_bias(const Floats& bias, int64_t first, float (&values)[kCount]) {
  with_type(bias.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(bias.data) + first;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __fadd_rn(values[i], static_cast<float>(from[i]));
  });
}

// `expert()` is called only if there is a bias. Where there is no run, the gate and so the result
// is 0.
template <class Expert>
OCTILE_DEVICE CastRun cast_activation(const GateUp& h, int row, int run, bool valid,
                                      Expert expert) {
  valid &= run * kRun < h.inner;
  const auto* gate =
      static_cast<const cast::bfloat16*>(h.data) + int64_t{row} * h.columns + run * kRun;
  const auto gate_run = load_aligned<cast::bfloat16>(gate, valid);
  const auto up_run = load_aligned<cast::bfloat16>(gate + h.inner, valid && !h.activation.ungated);
  float values[kRun];
  // The activation takes a few elements at a time, which saves registers.
  const auto activate_run = [&](const octile_activation& activation, bool has_bias) {
    constexpr int kPart = 4;
#pragma unroll
    for (int first = 0; first < kRun; first += kPart) {
      float gates[kPart], ups[kPart];
#pragma unroll
      for (int i = 0; i < kPart; ++i) {
        gates[i] = cast::unpack<cast::bfloat16>(gate_run.words[(first + i) / 2], i % 2);
        ups[i] = cast::unpack<cast::bfloat16>(up_run.words[(first + i) / 2], i % 2);
      }
      if (has_bias) {
        const int64_t index = int64_t{expert()} * h.columns + run * kRun + first;
        add_bias(h.bias, index, gates);
        if (!activation.ungated) add_bias(h.bias, index + h.inner, ups);
      }
      activations::activate(activation, gates, ups);
#pragma unroll
      for (int i = 0; i < kPart; ++i) values[first + i] = gates[i];
    }
  };
  // Plain SiLU has branch-free code of its own, since these short kernels miss the instruction
  // cache.
  if (h.is_plain) {
    activate_run({OCTILE_SILU, 1}, false);
  } else {
    activate_run(h.activation, h.bias.data && valid);
  }
  return cast_values(values);
}

OCTILE_DEVICE void store_run(const CastRows& out, int length, int row, int run,
                             const CastRun& cast_run) {
  if (run * kRun < length) {
    auto* to = reinterpret_cast<char*>(out.data + int64_t{row} * length + run * kRun);
    store_words<4>(to, cast_run.bytes.words);
  }
  if (run % kRunsPerBlock == 0) {
    out.scale[row * out.scale_row_stride + run / kRunsPerBlock * out.scale_k_stride] =
        cast_run.scale;
  }
}

}  // namespace octile::route
