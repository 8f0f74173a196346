// What a math warpgroup does with its finished sums. A thread holds two rows of the weight for two
// of every eight tokens, and the output wants each token's rows side by side.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"
#include "octile/gemm/mixed/mainloop.cuh"

namespace octile::mixed {

OCTILE_DEVICE int warpgroup_index() { return threadIdx.x / 128; }

// Under split-K, the CTAs of a cluster take turns to own the strips' sums. The others write theirs
// into the owner's stages. Returns a bit for each of the warpgroup's strips that this CTA owns.
template <int kStrips, int kWidth>
OCTILE_DEVICE uint32_t add_across_cluster(const Params& p, Sums<kStrips, kWidth>& sums) {
  const int others = p.splits.value - 1, rank = cluster_rank();
  const int slot_bytes = kWidth * kStripRows * sizeof(float);
  const auto for_each_strip = [&](auto visit) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint32_t turn = warpgroup_index() * kStrips + strip;
      const int owner = p.splits.take(turn);
      visit(strip, owner, memory_start() + turn * others * slot_bytes + threadIdx.x % 128 * 16);
    }
  };
  const auto for_each_quad = [&](int strip, auto visit) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) visit(sums.values[strip] + i, i / 4 * 128 * 16);
  };
  sync_cluster();
  for_each_strip([&](int strip, int owner, uint32_t slots) {
    if (rank == owner) return;
    const uint32_t to = in_cta(owner, slots + (rank - (rank > owner)) * slot_bytes);
    for_each_quad(strip, [&](float* quad, int offset) { store_in_cluster(to + offset, quad); });
  });
  sync_cluster();
  uint32_t owned = 0;
  for_each_strip([&](int strip, int owner, uint32_t slots) {
    if (rank != owner) return;
    owned |= 1 << strip;
#pragma unroll 1
    for (int slot = 0; slot < others; ++slot) {
      for_each_quad(strip, [&](float* quad, int offset) {
        const float4 other = shared<float4>(slots + slot * slot_bytes + offset);
        quad[0] += other.x, quad[1] += other.y, quad[2] += other.z, quad[3] += other.w;
      });
    }
  });
  return owned;
}

template <class C>
class TileStore {
  static constexpr int kRoundValues = kRoundTokens / 2;
  using Values = float[2][kRoundValues / 2];  // for the upper and the lower row

 public:
  OCTILE_DEVICE TileStore(const Params& p, const Work& work)
      : p_(p), work_(work), columns_(p.weight.rows >> p.gated) {}

  // Fetches into L1 what `store` will read.
  OCTILE_DEVICE void prefetch() const {
    const int strip = lane_index() % 4 / 2 % C::kStrips, half = lane_index() % 2;
    if (p_.bias.data) prefetch_near(address_of(p_.bias, bias_index(strip, half)));
    if (p_.weight.global_scales.data) prefetch_near(global_scale(strip, half));
    const int token = threadIdx.x % 128;
    if (C::kIsFp8 && !p_.row_tokens && token < work_.tokens)
      prefetch_near(p_.token_scales + work_.first_token + token);
  }

  // Stores the strips whose bits are set.
  template <int kWidth>
  OCTILE_DEVICE void store(const Sums<C::kStrips, kWidth>& sums, uint32_t strips) const {
    constexpr int kRounds = ceil_div(kWidth, kRoundTokens);
    const bool scales_tokens = C::kIsFp8 || p_.row_weights;
    if (scales_tokens) share_token_factors();
#pragma unroll 1
    for (int strip = 0; strip < C::kStrips; ++strip) {
      if (!(strips >> strip & 1)) continue;
      float factors[2], biases[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        factors[half] = strip ? sums.factors[C::kStrips - 1][half] : sums.factors[0][half];
        if (p_.weight.global_scales.data) factors[half] *= *global_scale(strip, half);
        biases[half] = p_.bias.data ? value_at(p_.bias, bias_index(strip, half)) : 0;
      }
#pragma unroll 1
      for (int round = 0; round * kRoundTokens < work_.tokens; ++round) {
        Values values;
        take_round<0, C::kStrips * kRounds>(sums.values, factors, strip * kRounds + round, values);
        if (scales_tokens) scale_by_token(round, values);
        if (p_.bias.data) {
#pragma unroll
          for (int i = 0; i < kRoundValues; ++i) values[i % 2][i / 2] += biases[i % 2];
        }
        if (p_.gated) activate(values);
        p_.out_aligned ? store_staged(strip, round, values) : store_each(strip, round, values);
      }
    }
  }

 private:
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
  OCTILE_DEVICE const float* global_scale(int strip, int half) const {
    return formats::global_scale_address(p_.weight, work_.matrix, weight_row(strip, half));
  }
  OCTILE_DEVICE uint32_t token_factors() const {
    const int pitch = round_up(p_.tile_tokens.value, kRoundTokens) * sizeof(float);
    return memory_start() + p_.memory.token_factors + warpgroup_index() * pitch;
  }
  static OCTILE_DEVICE void sync_warpgroup() {
    sync_threads(kWarpgroupBarrier + warpgroup_index(), 128);
  }

  OCTILE_DEVICE void share_token_factors() const {
    if (!p_.out_aligned) sync_warpgroup();  // otherwise the last tile has met since it read them
#pragma unroll
    for (int first = 0; first < C::kTokens; first += 128) {
      const int token = first + threadIdx.x % 128, row = work_.first_token + token;
      if (token >= work_.tokens) break;
      float factor = C::kIsFp8 ? p_.token_scales[p_.row_tokens ? p_.row_tokens[row] : row] : 1;
      if (p_.row_weights) factor *= p_.row_weights[row];
      shared<float>(token_factors() + 4 * token) = factor;
    }
    sync_warpgroup();
  }

  // The rounds are a loop, which keeps the activations' code short. Registers can't be indexed, so
  // this halves the range of rounds until one is left.
  template <int kBegin, int kEnd, int kCount>
  static OCTILE_DEVICE void take_round(const float (&sums)[C::kStrips][kCount],
                                       const float (&factors)[2], int round, Values& values) {
    constexpr int kRounds = ceil_div(kCount, kRoundValues);
    if constexpr (constexpr int kMiddle = (kBegin + kEnd) / 2; kMiddle > kBegin) {
      round < kMiddle ? take_round<kBegin, kMiddle>(sums, factors, round, values)
                      : take_round<kMiddle, kEnd>(sums, factors, round, values);
    } else {
#pragma unroll
      for (int i = 0; i < kRoundValues; ++i) {
        const int half = i / 2 % 2, from = kBegin % kRounds * kRoundValues + i;
        float& value = values[half][i / 4 * 2 + i % 2];
        value = from < kCount ? sums[kBegin / kRounds][from] : 0;
        // Being volatile keeps the product in its branch.
        asm volatile("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(factors[half]));
      }
    }
  }

  static OCTILE_DEVICE int token_of(int round, int index) {
    return round * kRoundTokens + index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
  }

  OCTILE_DEVICE void scale_by_token(int round, Values& values) const {
#pragma unroll
    for (int i = 0; i < kRoundValues / 2; i += 2) {
      const float2 two = shared<float2>(token_factors() + 4 * token_of(round, i));
#pragma unroll
      for (auto& row : values)
        row[i] = __fmul_rn(row[i], two.x), row[i + 1] = __fmul_rn(row[i + 1], two.y);
    }
  }

  // Calls `visit(index, upper, lower)` for each token, in a loop that isn't unrolled.
  template <class Visit>
  static OCTILE_DEVICE void in_turn(Values& values, Visit visit) {
    constexpr int kLast = kRoundValues / 2 - 1;
#pragma unroll 1
    for (int index = 0; index <= kLast; ++index) {
      float upper[] = {values[0][0]}, lower[] = {values[1][0]};
      visit(index, upper, lower);
#pragma unroll
      for (int i = 0; i < 2 * kLast; ++i) values[i % 2][i / 2] = values[i % 2][i / 2 + 1];
      values[0][kLast] = upper[0], values[1][kLast] = lower[0];
    }
  }

  // Only SiLU is short enough to unroll.
  OCTILE_DEVICE void activate(Values& values) const {
    const octile_activation& a = p_.activation;
    if (a.kind == OCTILE_SILU)
      return activations::activate({OCTILE_SILU, a.alpha, a.limit, a.up_offset}, values[0],
                                   values[1]);
    in_turn(values, [&](int, auto& gate, auto& up) { activations::activate(a, gate, up); });
  }

  OCTILE_DEVICE void store_each(int strip, int round, Values& values) const {
    const int first = column(strip, 0);
    in_turn(values, [&](int index, auto& upper, auto& lower) {
      const int token = token_of(round, index), row = work_.first_token + token;
      if (token >= work_.tokens) return;
      if (first < columns_) store_output(p_.out, row, first, upper[0]);
      if (first + 8 < columns_ && !p_.gated) store_output(p_.out, row, first + 8, lower[0]);
    });
  }

  // Transposes through shared memory, where a token has eight swizzled vectors of 16 bytes.
  OCTILE_DEVICE void store_staged(int strip, int round, const Values& values) const {
    const int thread = threadIdx.x % 128, warpgroup = warpgroup_index();
    const uint32_t staging = memory_start() + p_.memory.staging + warpgroup * kStagingBytes;
    const auto address = [&](int token, int vector) {
      return staging + token * 128 + 16 * (vector ^ token % 8);
    };
    uint32_t pairs[2][4];
    const auto round_to = [&](auto type) {
      using H = formats::Halves<decltype(type)>;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* two = &values[i / 4][i % 4 * 2];
        pairs[i / 4][i % 4] = H::bits(H::rounded(two[0], two[1]));
      }
    };
    p_.out.dtype == OCTILE_BFLOAT16 ? round_to(__nv_bfloat16()) : round_to(__half());
    sync_warpgroup();
    const int own_vector = thread / 32 * (2 >> p_.gated);
    store_transposed(address(lane_index(), own_vector), pairs[0]);
    if (!p_.gated) store_transposed(address(lane_index(), own_vector + 1), pairs[1]);
    sync_warpgroup();
    const int width = kStripRows >> p_.gated, vector = thread % 8;
    const int column = work_.first_row + (warpgroup * C::kStrips + strip) * width + 8 * vector;
    if (8 * vector >= width || column >= columns_) return;
#pragma unroll
    for (int in_round = thread / 8; in_round < kRoundTokens; in_round += 16) {
      const int token = round * kRoundTokens + in_round;
      if (token >= work_.tokens) break;
      const uint4 outputs = load_shared_vector(address(in_round, vector));
      const int64_t index = (work_.first_token + token) * p_.out.row_stride + column;
      store_words<4>(static_cast<char*>(p_.out.data) + 2 * index, &outputs.x);
    }
  }

  const Params& p_;
  const Work& work_;
  const int columns_;  // of the output
};

}  // namespace octile::mixed
