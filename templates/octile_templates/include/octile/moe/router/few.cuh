// The router's product for a few tokens, by mma.sync on operands that go straight into registers.
// Experts are the MMA's 16 rows and tokens its 8 columns, twice over. Each quad of lanes loads 32
// neighbouring columns of its rows. The order of K doesn't matter, since both operands share it.
//
// With the norm, it multiplies (x + residual) * weight, exactly, and also sums the squares. The
// next launch scales the logits by 1 / rms, so no CTA needs a whole token.
#pragma once

#include "octile/common/half_mma.cuh"
#include "octile/moe/router/runs.cuh"

namespace octile::router {

template <class T>
OCTILE_DEVICE void multiply_runs(float (&sums)[4], const Run<T>& upper, const Run<T>& lower,
                                 const Run<T>& tokens) {
#pragma unroll
  for (int i = 0; i < tokens.kWords; i += 2) {
    multiply_halves<T>(sums,
                       {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]},
                       {tokens.words[i], tokens.words[i + 1]});
  }
}

// One warp's sums for 8 tokens.
template <class X, bool kNorm>
struct TokenSums {
  float logits[4] = {};
  float low_logits[4] = {};  // of what rounding the product with the norm's weight leaves
  float squares[4] = {};     // the tokens times themselves, of which the diagonal counts

  template <int kTerms>
  OCTILE_DEVICE void add(const Run<X> (&experts)[kTerms][2], Run<X> x, const Run<X>& residual,
                         const Run<X>& weight) {
    if constexpr (kNorm) {
      static_assert(std::is_same_v<X, bfloat16>);  // in float16 the product could overflow
      Run<X> sum, low;
#pragma unroll
      for (int i = 0; i < x.kWords; ++i) {
        asm("{ .reg .b32 negated; add.rn.bf16x2 %0, %3, %4; mul.rn.bf16x2 %1, %0, %5;"
            "neg.bf16x2 negated, %1; fma.rn.bf16x2 %2, %0, %5, negated; }"
            : "=&r"(sum.words[i]), "=&r"(x.words[i]), "=r"(low.words[i])
            : "r"(uint32_t{x.words[i]}), "r"(residual.words[i]), "r"(weight.words[i]));
      }
      multiply_runs(squares, sum, sum, sum);
#pragma unroll
      for (int term = 0; term < smaller(kTerms, 2); ++term) {
        multiply_runs(low_logits, experts[term][0], experts[term][1], low);
      }
    }
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      multiply_runs(term ? low_logits : logits, experts[term][0], experts[term][1], x);
    }
  }

  // A token's row gets its logits, and then its squares.
  OCTILE_DEVICE void write(float* rows) const {
    const int quad = lane_index() / 4, token = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[(token + i % 2) * kFewPitch + quad + i / 2 * 8] = logits[i] + low_logits[i];
    }
    if (kNorm && token == quad / 2 * 2) {
      rows[quad * kFewPitch + kFewTile] = quad % 2 ? squares[1] : squares[0];
    }
  }
};

// Leaves a warp's sums for kHalves times 8 tokens in `sums`. The router is of x's type, or float32
// beside bfloat16. The addresses are computed before the wait for the previous kernel, since all
// that follows the wait adds to the layer's time.
template <class X, class Router, bool kNorm, int kHalves>
OCTILE_DEVICE void multiply_few(const FewParams& p, int warp, float* sums) {
  constexpr int kTerms = std::is_same_v<X, Router> ? 1 : 3;
  constexpr int kSteps = kTerms > 1 || (kNorm && kHalves > 1) ? 2 : 3;  // what the registers hold
  const int split = blockIdx.y * p.split_columns, begin = split + warp * p.warp_columns;
  const int length = smaller(p.warp_columns, smaller(split + p.split_columns, p.hidden) - begin);
  const int own = lane_index() % 4 * kRun;

  // Past the last expert or token, a lane repeats that one.
  const auto start_of = [&](const Rows& rows, int row, int bytes) {
    return pinned(rows.at(row) + int64_t{begin + own} * bytes);
  };
  const char *expert_rows[2], *x_rows[2], *residual_rows[2];
  const char* weight_row = start_of(p.norm_weight, 0, sizeof(X));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_index() / 4 + 8 * half;
    const int expert = smaller<int>(blockIdx.x * kFewTile + row, p.experts - 1);
    const int token = smaller<int>(blockIdx.z * kFewTile + row, p.out.tokens - 1);
    expert_rows[half] = start_of(p.router, expert, sizeof(Router));
    x_rows[half] = start_of(p.x, token, sizeof(X));
    residual_rows[half] = start_of(p.residual, token, sizeof(X));
  }
#pragma unroll 1
  for (int column = 0; column + own < length; column += kFewStep) {
    prefetch_line(expert_rows[0] + column * sizeof(Router));
    prefetch_line(expert_rows[1] + column * sizeof(Router));
    if (kNorm) prefetch_line(weight_row + column * sizeof(X));
  }
  wait_for_previous_kernel();

  TokenSums<X, kNorm> halves[kHalves];
#pragma unroll 1
  for (int left = length; left > 0; left -= kSteps * kFewStep) {
    Run<Router> experts[kSteps][2];
    Run<X> x[kSteps][kHalves], residual[kSteps][kHalves], weight[kSteps];
#pragma unroll
    for (int i = 0, column = 0; i < kSteps; ++i, column += kFewStep) {
      const bool valid = column + own < left;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        experts[i][half] = load<Router>(expert_rows[half], column, valid);
        if (half == kHalves) break;
        x[i][half] = load<X>(x_rows[half], column, valid);
        residual[i][half] = load<X>(residual_rows[half], column, kNorm && valid && p.residual.data);
      }
      weight[i] = load<X>(weight_row, column, kNorm && valid);
    }
    weight_row += kSteps * kFewStep * sizeof(X);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      expert_rows[half] += kSteps * kFewStep * sizeof(Router);
      x_rows[half] += kSteps * kFewStep * sizeof(X);
      residual_rows[half] += kSteps * kFewStep * sizeof(X);
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i == 2 && left <= i * kFewStep) break;
      Run<X> terms[kTerms][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (kTerms == 1) {
          terms[0][half] = experts[i][half];
        } else {
          float values[kRun];
          unpack(experts[i][half], values);
#pragma unroll
          for (auto& term : terms) term[half] = take_term(values);
        }
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        halves[half].add(terms, x[i][half], residual[i][half], weight[i]);
      }
    }
  }
#pragma unroll
  for (int half = 0; half < kHalves; ++half) halves[half].write(sums + 8 * half * kFewPitch);
}

template <class X, class Router, bool kNorm>
__global__ void __launch_bounds__(32 * kFewWarps, 1)
    few_kernel(const __grid_constant__ FewParams p) {
  extern __shared__ float warp_sums[];  // [warps, kFewTile, kFewPitch]
  release_next_kernel();
  const int warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  const int first_expert = blockIdx.x * kFewTile, first_token = blockIdx.z * kFewTile;
  const int tokens = smaller(p.out.tokens - first_token, kFewTile);
  if (tokens <= 8) {
    multiply_few<X, Router, kNorm, 1>(p, warp, warp_sums + warp * kFewTile * kFewPitch);
  } else {
    multiply_few<X, Router, kNorm, 2>(p, warp, warp_sums + warp * kFewTile * kFewPitch);
  }
  __syncthreads();

  constexpr int kColumns = kFewTile + kNorm;
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < tokens * kColumns; index += blockDim.x) {
    const int token = index / kColumns, column = index % kColumns;
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kFewWarps; ++other) {
      if (other < warps) sum += warp_sums[(other * kFewTile + token) * kFewPitch + column];
    }
    if (column == kFewTile) {
      if (first_expert == 0) p.out.squares_of(first_token + token)[blockIdx.y] = sum;
    } else {
      *p.out.logit(first_token + token, first_expert + column, blockIdx.y) = sum;
    }
  }
}

}  // namespace octile::router
