// The backward pass between an expert's two products: the activation's derivative, the routing
// weight and its gradient, and the casts of all that the other GEMMs read.
#pragma once

#include "octile/epilogues/activations.cuh"
#include "octile/moe/train/tile.cuh"

namespace octile::train {

constexpr int kChunk = 8;
using Chunk = cast::Run<cast::bfloat16, kChunk>;

// Turns the gate, up and the gradient into the gate's gradient, up's, and the weighted activation.
// Returns the dot product of the activation and the gradient.
template <class Function>
OCTILE_DEVICE float derive(const octile_activation& a, const Function& function, float weight,
                           Chunk (&chunks)[kGradientTiles]) {
  float gates[kChunk], ups[kChunk], others[kChunk], dot = 0;
  cast::unpack(chunks[0], gates);
  cast::unpack(chunks[1], ups);
  cast::unpack(chunks[2], others);
  const float limit = a.limit > 0 ? a.limit : INFINITY;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const auto gate = function.derive(min_or_nan(gates[i], limit));
    const auto up =
        activations::derive_up<Function>(a, max_or_nan(min_or_nan(ups[i], limit), -limit));
    const float activated = gate.value * up.value, weighted = others[i] * weight;
    dot += activated * others[i];
    gates[i] = gates[i] > limit ? 0 : weighted * up.value * gate.slope;
    ups[i] = fabsf(ups[i]) > limit ? 0 : weighted * gate.value * up.slope;
    others[i] = activated * weight;
  }
  chunks[0] = cast::pack<cast::bfloat16>(gates);
  chunks[1] = cast::pack<cast::bfloat16>(ups);
  chunks[2] = cast::pack<cast::bfloat16>(others);
  return dot;
}

__global__ void __launch_bounds__(kGradientThreads, 2)
    gradient_kernel(const __grid_constant__ GradientParams p) {
  using ResultTile = Tile<cast::bfloat16, kGradientThreads>;
  constexpr int kLanes = kTile / kChunk, kStride = kGradientThreads / kLanes;
  extern __shared__ __align__(16) char memory[];
  const auto tile = [](int index) { return ResultTile{memory + index * ResultTile::kBytes}; };
  const Corner corner(p.sorted);
  const int first = threadIdx.x / kLanes, position = threadIdx.x % kLanes * kChunk;
  // The thread's columns of gate_up. Those of up need the same inputs as their gate's.
  const int column = corner.column + position;
  const bool inside = column < p.width, is_up = column >= p.inner;
  const bool has_activation = corner.column < p.inner;
  wait_for_previous_kernel();
  release_next_kernel();
  if (choice_of(p.sorted, corner.row) < 0) return;

  // The inputs are copied into the tiles that will hold the results, so that all of a thread's
  // loads are in flight at once. A copy of no bytes writes zeros.
  const int source = !inside ? 0 : is_up ? column - p.inner : column;
  const int up_offset = p.width - p.inner;
#pragma unroll
  for (int line = first, i = 0; i < kTile / kStride; ++i, line += kStride) {
    const int64_t row = corner.row + line;
    const auto* gate = static_cast<const cast::bfloat16*>(p.gate_up) + row * p.width + source;
    const cast::bfloat16* sources[] = {
        gate, gate + up_offset,
        static_cast<const cast::bfloat16*>(p.gradient) + row * p.inner + source};
#pragma unroll
    for (int each = 0; each < kGradientTiles; ++each) {
      const uint32_t to = __cvta_generic_to_shared(tile(each).at(line, position));
      const int bytes = each == 1 && up_offset == 0 ? 0 : 16;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(sources[each]),
                   "r"(bytes)
                   : "memory");
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

#pragma unroll 1
  for (int line = first; line < kTile; line += kStride) {
    const int choice = choice_of(p.sorted, corner.row + line);
    const auto place = [&](int each) -> uint4& {
      return *reinterpret_cast<uint4*>(tile(each).at(line, position));
    };
    Chunk chunks[kGradientTiles] = {};
    float dot = 0;
    if (choice >= 0 && inside) {
      const float weight = value_at(p.weights, choice);
#pragma unroll
      for (int each = 0; each < kGradientTiles; ++each) {
        const uint4 words = place(each);
        chunks[each] = {{words.x, words.y, words.z, words.w}};
      }
      activations::with_gate_function(p.activation, [&](const auto& function) {
        dot = derive(p.activation, function, weight, chunks);
      });
      if (is_up) chunks[0] = chunks[1], chunks[2] = {}, dot = 0;
    }
#pragma unroll
    for (int each = 0; each < kGradientTiles; ++each) {
      const uint32_t* words = chunks[each].words;
      place(each) = {words[0], words[1], words[2], words[3]};
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      dot += __shfl_xor_sync(0xffffffff, dot, distance);
    }
    if (position == 0 && choice >= 0 && has_activation && p.weight_gradients) {
      p.weight_gradients[int64_t{corner.column / kTile} * p.sorted.choices + choice] = dot;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int half = 0; half <= p.takes_both; ++half) {
    const int first_column = half * p.inner + corner.column;
    write_casts(tile(half), p.gate_up_gradient, corner.row, first_column, p.sorted.rows, p.width);
    if (p.column_sums && threadIdx.x / kTile == half) {
      write_column_sums(tile(half), p.column_sums, corner.row, first_column, p.width,
                        [](int) { return 1.0f; });
    }
  }
  if (has_activation)
    write_casts(tile(2), p.weighted, corner.row, corner.column, p.sorted.rows, p.inner);
}

}  // namespace octile::train
