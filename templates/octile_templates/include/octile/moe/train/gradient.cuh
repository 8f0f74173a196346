// The backward pass between an expert's two products: the activation's derivative, the routing
// weight and its gradient, and the casts of all that the other GEMMs read.
#pragma once

#include "octile/epilogues/activations.cuh"
#include "octile/moe/train/tile.cuh"

namespace octile::train {

constexpr int kChunk = 8;
using Chunk = cast::Run<cast::bfloat16, kChunk>;
using ResultTile = Tile<cast::bfloat16>;

// Turns the gate, up and the gradient into the gate's gradient, up's, and the weighted activation.
// Returns the dot product of the activation and the gradient.
template <class Function>
OCTILE_DEVICE float derive(const octile_activation& a, const Function& function, float weight,
                           Chunk (&chunks)[kGradientTiles]) {
  float gates[kChunk], ups[kChunk], others[kChunk], dot = 0;
  cast::unpack(chunks[0], gates);
  cast::unpack(chunks[1], ups);
  cast::unpack(chunks[2], others);
  if (OCTILE_UNLIKELY(a.limit > 0)) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      gates[i] = min_or_nan(gates[i], a.limit);
      ups[i] = max_or_nan(min_or_nan(ups[i], a.limit), -a.limit);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const auto gate = function.derive(gates[i]);
    const auto up = activations::derive_up<Function>(a, ups[i]);
    const float activated = gate.value * up.value, weighted = others[i] * weight;
    dot += activated * others[i];
    gates[i] = weighted * up.value * gate.slope;
    ups[i] = weighted * gate.value * up.slope;
    others[i] = activated * weight;
  }
  if (OCTILE_UNLIKELY(a.limit > 0)) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const auto given = [&](int each) {
        return cast::unpack<cast::bfloat16>(chunks[each].words[i / 2], i % 2);
      };
      if (given(0) > a.limit) gates[i] = 0;
      if (fabsf(given(1)) > a.limit) ups[i] = 0;
    }
  }
  chunks[0] = cast::pack<cast::bfloat16>(gates);
  chunks[1] = cast::pack<cast::bfloat16>(ups);
  chunks[2] = cast::pack<cast::bfloat16>(others);
  return dot;
}

// A thread's share of a CTA's three tiles, which hold the inputs and then the results.
struct GradientShare {
  static constexpr int kLanes = kTile / kChunk, kStride = kGradientThreads / kLanes;
  const GradientParams& p;
  const Corner corner;
  char* const memory;
  const int first = threadIdx.x / kLanes, position = threadIdx.x % kLanes * kChunk;
  // Its columns of gate_up. Those of up need the same inputs as their gate's.
  const int column = corner.column + position;
  const bool inside = column < p.width, is_up = column >= p.inner;
  const bool has_activation = corner.column < p.inner;

  OCTILE_DEVICE ResultTile tile(int index) const { return {memory + index * ResultTile::kBytes}; }

  // Without a gate, up's tile gets zeros.
  OCTILE_DEVICE void start_copies() const {
    const int source = !inside ? 0 : is_up ? column - p.inner : column;
    const int up_offset = p.width - p.inner;
#pragma unroll
    for (int line = first, i = 0; i < kTile / kStride; ++i, line += kStride) {
      const int64_t row = corner.row + line;
      const auto* gate = static_cast<const cast::bfloat16*>(p.gate_up) + row * p.width + source;
      copy_vector(tile(0).at(line, position), gate, 16);
      copy_vector(tile(1).at(line, position), gate + up_offset, up_offset ? 16 : 0);
      copy_vector(tile(2).at(line, position),
                  static_cast<const cast::bfloat16*>(p.gradient) + row * p.inner + source, 16);
    }
  }

  // `choices` and `weights` have those of the tile's rows.
  template <class Function>
  OCTILE_DEVICE void derive_rows(const Function& function, const int* choices,
                                 const float* weights) const {
#pragma unroll 1
    for (int line = first; line < kTile; line += kStride) {
      const auto place = [&](int each) -> uint4& {
        return *reinterpret_cast<uint4*>(tile(each).at(line, position));
      };
      const int choice = choices[line];
      Chunk chunks[kGradientTiles] = {};
      float dot = 0;
      if (choice >= 0 && inside) {
#pragma unroll
        for (int each = 0; each < kGradientTiles; ++each) {
          const uint4 words = place(each);
          chunks[each] = {{words.x, words.y, words.z, words.w}};
        }
        dot = derive(p.activation, function, weights[line], chunks);
        if (is_up) chunks[0] = chunks[1], chunks[2] = {}, dot = 0;
      }
#pragma unroll
      for (int each = 0; each < kGradientTiles; ++each) {
        const uint32_t* words = chunks[each].words;
        place(each) = {words[0], words[1], words[2], words[3]};
      }
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
        dot += __shfl_xor_sync(kAllLanes, dot, distance);
      }
      if (position == 0 && choice >= 0 && has_activation && p.weight_gradients) {
        p.weight_gradients[int64_t{corner.column / kTile} * p.sorted.choices + choice] = dot;
      }
    }
  }

  // kCastThreads threads call this.
  OCTILE_DEVICE void write_casts(int index) const {
    const bool is_activation = index == kGradientTiles - 1;
    if (is_activation && !has_activation) return;
    const octile_both_casts& out = is_activation ? p.weighted : p.gate_up_gradient;
    const int first_column = corner.column + (index == 1 ? p.inner : 0);
    const int cols = is_activation ? p.inner : p.width;
    write_cast<false>(tile(index), out.data, out.scale, first_column, cols, p.sorted.rows,
                      [&](int line) { return corner.row + line; });
    write_transposed(tile(index), out, corner.row, first_column, p.sorted.rows, cols);
    if (p.column_sums && !is_activation && threadIdx.x % kCastThreads < kTile) {
      write_column_sums(tile(index), p.column_sums, corner.row, first_column, cols,
                        [](int) { return 1.0f; });
    }
  }
};

__global__ void __launch_bounds__(kGradientThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams p) {
  extern __shared__ __align__(16) char memory[];
  __shared__ int choices[kTile];
  __shared__ float weights[kTile];
  const GradientShare share{p, Corner(p.sorted), memory};
  wait_for_previous_kernel();
  release_next_kernel();
  const int choice = choice_of(p.sorted, share.corner.row + threadIdx.x % kTile);
  if (choice_of(p.sorted, share.corner.row) < 0) return;

  share.start_copies();
  if (threadIdx.x < kTile) {
    choices[threadIdx.x] = choice;
    weights[threadIdx.x] = choice < 0 ? 0 : value_at(p.weights, choice);
  }
  __syncthreads();
  wait_for_copies();
  activations::with_gate_function(
      p.activation, [&](const auto& function) { share.derive_rows(function, choices, weights); });
  __syncthreads();
  // The CTA's two halves take the tiles in turn. Up has a tile only if the CTA takes both.
#pragma unroll 1
  for (int turn = threadIdx.x / kCastThreads; turn < 2 + p.takes_both; turn += 2) {
    share.write_casts(p.takes_both ? turn : 2 * turn);
  }
}

}  // namespace octile::train
