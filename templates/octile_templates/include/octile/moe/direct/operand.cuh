// A direct kernel's vectors in shared memory: FP8 values widened to float16, and their scales.
#pragma once

#include "octile/moe/direct/params.hpp"
#include "octile/moe/route/runs.cuh"
#include "octile/moe/route/sort.cuh"

namespace octile::direct {

// A chosen expert's weights; null if the choice is dropped.
struct alignas(16) Matrix {
  const char* data;
  const char* scale;
};

// The whole CTA calls each step, and each ends with a barrier.
struct Operand {
  uint4 *low, *high;  // the two halves of each run lie apart, which avoids bank conflicts
  float* scales;
  Matrix* matrices;
  int* experts;    // one for each choice, or -1 if it is dropped
  float* factors;  // each choice's routing weight, if this launch applies it

  explicit OCTILE_DEVICE Operand(int blocks) {
    extern __shared__ uint4 vectors[];
    __shared__ int chosen_experts[kMostChoices];
    __shared__ float chosen_factors[kMostChoices];
    __shared__ Matrix chosen_matrices[kMostChoices];
    matrices = chosen_matrices;
    low = vectors;
    high = low + blocks * route::kRunsPerBlock;
    scales = reinterpret_cast<float*>(high + blocks * route::kRunsPerBlock);
    experts = chosen_experts;
    factors = chosen_factors;
  }

  OCTILE_DEVICE void read_choices(const route::Choices& choices, const Matrices& all,
                                  const Floats& weights) const {
    if (threadIdx.x < choices.count) {
      const int64_t id = route::id_of(choices, threadIdx.x);
      factors[threadIdx.x] = weights.data ? value_at(weights, threadIdx.x) : 1;
      const int expert = experts[threadIdx.x] = route::expert_for(choices, id);
      const Matrix matrix = {all.data + expert * all.batch_stride,
                             all.scale + expert * all.scale_batch_stride};
      matrices[threadIdx.x] = expert < 0 ? Matrix{} : matrix;
    }
    __syncthreads();
  }

  OCTILE_DEVICE void cast_tokens(const Params& p) const {
    const int runs = p.x.runs.value;
    route::cast_input(p.x, threadIdx.x, p.tokens * runs, blockDim.x,
                      [&](int token, int run, const route::CastRun& cast_run) {
                        store(token * runs + run, cast_run, p.x.dtype == OCTILE_E5M2);
                      });
    __syncthreads();
  }

  // A dropped choice becomes zeros, whatever its weight and the workspace hold.
  OCTILE_DEVICE void cast_activations(const Params& p) const {
    const int end = p.choices.count * p.gate_up.runs.value;
    for (int index = threadIdx.x; index - lane_index() < end; index += blockDim.x) {
      uint32_t choice = index;
      const int run = p.gate_up.runs.take(choice), expert = index < end ? experts[choice] : -1;
      route::CastRun result =
          route::cast_activation(p.gate_up, choice, run, expert >= 0, [&] { return expert; });
      result.scale *= expert >= 0 ? factors[choice] : 0;
      if (index < end) store(index, result, false);
    }
    __syncthreads();
  }

 private:
  OCTILE_DEVICE void store(int run, const route::CastRun& cast_run, bool e5m2) const {
    const auto widened = [&](uint32_t first, uint32_t second) {
      return uint4{decode_pair(first, e5m2), decode_pair(first >> 16, e5m2),
                   decode_pair(second, e5m2), decode_pair(second >> 16, e5m2)};
    };
    low[run] = widened(cast_run.bytes.words[0], cast_run.bytes.words[1]);
    high[run] = widened(cast_run.bytes.words[2], cast_run.bytes.words[3]);
    if (run % route::kRunsPerBlock == 0) scales[run / route::kRunsPerBlock] = cast_run.scale;
  }
};

}  // namespace octile::direct
