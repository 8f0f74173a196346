// What a math warpgroup does with its finished sums: it scales them, adds the bias, activates them
// in a layer's first GEMM, and writes them.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"
#include "octile/gemm/mixed/mainloop.cuh"
#include "octile/gemm/mixed/staging.cuh"

namespace octile::mixed {

template <class C>
class TileStore {
 public:
  OCTILE_DEVICE TileStore(const Params& p, const Work& work, int warpgroup)
      : p_(p), work_(work), warpgroup_(warpgroup), columns_(p.weight.rows >> p.gated) {}

  // Fetches into L1 what `store` will read.
  OCTILE_DEVICE void prefetch() const {
    const int strip = lane_index() % 4 / 2 % C::kStrips, half = lane_index() % 2;
    if (OCTILE_UNLIKELY(p_.bias.data)) prefetch_near(address_of(p_.bias, bias_index(strip, half)));
    if (has_global_scale()) prefetch_near(global_scale(strip, half));
    const int token = thread_in_warpgroup();
    if (C::kIsFp8 && !p_.row_tokens && token < work_.tokens)
      prefetch_near(p_.token_scales + work_.first_token + token);
  }

  // Stores the strips whose bits are set.
  template <int kWidth>
  OCTILE_DEVICE void store(const Sums<C::kStrips, kWidth>& sums, uint32_t strips) const {
    if (scales_tokens()) share_token_factors();
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      if (C::kStrips > 1 && !(strips >> strip & 1)) continue;
      float factors[] = {sums.factors[strip][0], sums.factors[strip][1]}, biases[2] = {};
      if (has_global_scale())
        factors[0] *= *global_scale(strip, 0), factors[1] *= *global_scale(strip, 1);
      if (OCTILE_UNLIKELY(p_.bias.data)) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          biases[half] = value_at(p_.bias, bias_index(strip, half));
      }
      if (p_.is_plain) {
        store_plain<kWidth>(strip, sums.values[strip], factors, biases);
      } else if (kWidth > kRoundTokens && is_gated_silu()) {
        store_gated_silu<kWidth>(strip, sums.values[strip], factors, biases);
      } else {
        store_any<kWidth>(strip, sums.values[strip], factors, biases);
      }
    }
  }

 private:
  // Where K is short, this takes as long as the products, so it is unrolled.
  template <int kWidth>
  OCTILE_DEVICE void store_plain(int strip, const float (&sums)[kWidth / 2],
                                 const float (&factors)[2], const float (&biases)[2]) const {
    Staging rounds = staging(strip, 0, false);
#pragma unroll
    for (int first = 0; first < kWidth; first += kRoundTokens) {
      Round<kWidth> values;
      for_each_value(values, [&](float& value, int half, int index) {
        value = sums[first / 2 + index];
        value = C::kIsFp8 ? value * factors[half] : fmaf(value, factors[half], biases[half]);
      });
      if constexpr (C::kIsFp8) scale_by_token(first, values, biases);
      rounds.store_next(values);
    }
  }

  OCTILE_DEVICE bool is_gated_silu() const {
    return p_.gated && p_.activation.kind == OCTILE_SILU && p_.out_aligned && !p_.row_weights;
  }

  // Unrolled like `store_plain`, but with the roundings of `store_any`, so all widths agree.
  template <int kWidth>
  OCTILE_DEVICE void store_gated_silu(int strip, const float (&sums)[kWidth / 2],
                                      const float (&factors)[2], const float (&biases)[2]) const {
    const octile_activation& a = p_.activation;
    Staging rounds = staging(strip, 0, true);
#pragma unroll
    for (int first = 0; first < kWidth; first += kRoundTokens) {
      Round<kWidth> values;
      for_each_value(values, [&](float& value, int half, int index) {
        value = __fmul_rn(sums[first / 2 + index], factors[half]);
        if constexpr (!C::kIsFp8) value += biases[half];
      });
      if constexpr (C::kIsFp8) scale_by_token(first, values, biases);
      activations::activate({OCTILE_SILU, a.alpha, a.limit, a.up_offset}, values[0], values[1]);
      rounds.store_next(values);
    }
  }

  // Here the rounds are a loop, which keeps the activations' code short.
  template <int kWidth>
  OCTILE_DEVICE void store_any(int strip, const float (&sums)[kWidth / 2],
                               const float (&factors)[2], const float (&biases)[2]) const {
    // Where the sums leave few registers, a round is half as long.
    constexpr int kStep = smaller(kWidth, kRoundTokens >> (C::kMathRegisters - kWidth / 2 < 56));
#pragma unroll 1
    for (int first = 0; first < smaller(kWidth, work_.tokens); first += kStep) {
      Round<kStep> values;
      with_constant<0, kWidth / kStep>(first / unsigned(kStep), [&](auto known) {
        for_each_value(values, [&](float& value, int half, int index) {
          // Being volatile keeps this in its branch.
          asm volatile("mul.rn.f32 %0, %1, %2;"
                       : "=f"(value)
                       : "f"(sums[known * kStep / 2 + index]), "f"(factors[half]));
        });
      });
      if (scales_tokens()) {
        scale_by_token(first, values, biases);
      } else {
        for_each_value(values, [&](float& value, int half, int) { value += biases[half]; });
      }
      if (p_.gated || p_.activation.ungated) activate(values);
      if (p_.out_aligned) {
        staging(strip, first, p_.gated).store_next(values);
      } else {
        store_each(strip, first, values);
      }
    }
  }

  OCTILE_DEVICE Staging staging(int strip, int first, bool gated) const {
    Work rest = work_;
    rest.first_token += first, rest.tokens -= first;
    return {p_, rest, warpgroup_, warpgroup_ * C::kStrips + strip, gated};
  }

  // Calls `visit` with each value, its row, and its index among the round's sums.
  template <int kCount, class Visit>
  static OCTILE_DEVICE void for_each_value(float (&values)[2][kCount], Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) visit(values[i / 2 % 2][i / 4 * 2 + i % 2], i / 2 % 2, i);
  }

  // Registers can't be indexed, so this halves the range of a number until one value is left.
  template <int kBegin, int kEnd, class Body>
  static OCTILE_DEVICE void with_constant(int number, Body body) {
    if constexpr (constexpr int kMiddle = (kBegin + kEnd) / 2; kMiddle > kBegin) {
      number < kMiddle ? with_constant<kBegin, kMiddle>(number, body)
                       : with_constant<kMiddle, kEnd>(number, body);
    } else {
      body(std::integral_constant<int, kBegin>());
    }
  }

  OCTILE_DEVICE int column(int strip, int half) const {
    const LaneRows<C> rows(p_, lane_index() / 4);
    return work_.first_row + rows.first + rows.offset(strip, p_.gated ? 0 : half);
  }
  OCTILE_DEVICE int weight_row(int strip, int half) const {
    return smaller(column(strip, half), columns_ - 1) + (p_.gated ? half * columns_ : 0);
  }
  OCTILE_DEVICE int64_t bias_index(int strip, int half) const {
    return int64_t{work_.matrix} * p_.weight.rows + weight_row(strip, half);
  }
  OCTILE_DEVICE bool has_global_scale() const {
    return C::Format::kHasGlobalScale && p_.weight.global_scales.data;
  }
  OCTILE_DEVICE const float* global_scale(int strip, int half) const {
    return formats::global_scale_address(p_.weight, work_.matrix, weight_row(strip, half));
  }

  OCTILE_DEVICE bool scales_tokens() const { return C::kIsFp8 || p_.row_weights; }
  OCTILE_DEVICE uint32_t token_factors() const {
    const int pitch = round_up(p_.tile_tokens.value, kRoundTokens) * sizeof(float);
    return memory_start() + p_.memory.token_factors + warpgroup_ * pitch;
  }

  OCTILE_DEVICE void share_token_factors() const {
    // The warps must be done with the last tile's factors. Staging has seen to that, if it ran.
    if (!p_.out_aligned) sync_warpgroup(warpgroup_);
#pragma unroll
    for (int first = 0; first < C::kTokens; first += 128) {
      const int token = first + thread_in_warpgroup(), row = work_.first_token + token;
      if (token >= work_.tokens) break;
      float factor = C::kIsFp8 ? p_.token_scales[p_.row_tokens ? p_.row_tokens[row] : row] : 1;
      if (p_.row_weights) factor *= p_.row_weights[row];
      shared<float>(token_factors() + 4 * token) = factor;
    }
    sync_warpgroup(warpgroup_);
  }

  // `first` is the round's first token, here and below.
  static OCTILE_DEVICE int token_of(int first, int index) {
    return first + index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
  }

  template <int kCount>
  OCTILE_DEVICE void scale_by_token(int first, float (&values)[2][kCount],
                                    const float (&biases)[2]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 two = shared<float2>(token_factors() + 4 * token_of(first, i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        values[half][i] = fmaf(values[half][i], two.x, biases[half]);
        values[half][i + 1] = fmaf(values[half][i + 1], two.y, biases[half]);
      }
    }
  }

  // Calls `visit(index, upper, lower)` for each token, in a loop that isn't unrolled.
  template <int kCount, class Visit>
  static OCTILE_DEVICE void in_turn(float (&values)[2][kCount], Visit visit) {
#pragma unroll 1
    for (int index = 0; index < kCount; ++index) {
      float upper[] = {values[0][0]}, lower[] = {values[1][0]};
      visit(index, upper, lower);
#pragma unroll
      for (int i = 0; i < 2 * (kCount - 1); ++i) values[i % 2][i / 2] = values[i % 2][i / 2 + 1];
      values[0][kCount - 1] = upper[0], values[1][kCount - 1] = lower[0];
    }
  }

  // Gated SiLU and ungated squared ReLU are unrolled. The other activations share one loop, which
  // keeps the code small. Without a gate, it takes the upper row and then the lower.
  template <int kCount>
  OCTILE_DEVICE void activate(float (&values)[2][kCount]) const {
    const octile_activation& a = p_.activation;
    if (a.kind == OCTILE_RELU2 && a.ungated && a.limit == 0) {
      return for_each_value(
          values, [](float& value, int, int) { value = activations::Relu2().apply(value); });
    }
    if (a.kind == OCTILE_SILU && !a.ungated)
      return activations::activate({OCTILE_SILU, a.alpha, a.limit, a.up_offset}, values[0],
                                   values[1]);
    in_turn(values, [&](int, auto& upper, auto& lower) {
#pragma unroll 1
      for (int turn = p_.gated; turn < 2; ++turn) {
        float up[] = {p_.gated ? lower[0] : 0};
        activations::activate(a, upper, up);
        if (const float done = upper[0]; !p_.gated) upper[0] = lower[0], lower[0] = done;
      }
    });
  }

  template <int kCount>
  OCTILE_DEVICE void store_each(int strip, int first, float (&values)[2][kCount]) const {
    const int left = column(strip, 0);
    in_turn(values, [&](int index, auto& upper, auto& lower) {
      const int token = token_of(first, index), row = work_.first_token + token;
      if (token >= work_.tokens) return;
      if (left < columns_) store_output(p_.out, row, left, upper[0]);
      if (left + 8 < columns_ && !p_.gated) store_output(p_.out, row, left + 8, lower[0]);
    });
  }

  const Params& p_;
  const Work& work_;
  const int warpgroup_, columns_;  // the output's columns
};

}  // namespace octile::mixed
