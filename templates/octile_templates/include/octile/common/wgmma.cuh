// What the kernels that use WGMMA share, on CuTe's atoms.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <cute/container/tuple.hpp>
#include <cute/int_tuple.hpp>
#include <utility>

#include "octile/common/math.hpp"

namespace octile {

namespace gmma = cute::SM90::GMMA;

// Describes K-major rows of 128 bytes under the 128-byte swizzle. `position` counts 16 bytes.
OCTILE_DEVICE uint64_t descriptor(uint32_t position) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowsApart = (8ull * 128 / 16) << 32;
  return kSwizzle128 | kEightRowsApart | position;
}

// Stops the compiler from moving the values' computation or their uses across this point.
template <class T, int kCount>
OCTILE_DEVICE void pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) cute::warpgroup_fence_operand(value);
}

template <class Atom, size_t... I>
OCTILE_DEVICE void call_atom(float* sums, const uint32_t (&rows)[4], uint64_t columns, bool adds,
                             std::index_sequence<I...>) {
  Atom::fma(rows[0], rows[1], rows[2], rows[3], columns, sums[I]..., gmma::ScaleOut(adds));
}

// Starts one WGMMA of 64 rows in registers by kWidth columns in shared memory, over 32 bytes of K.
template <class Rows, class Columns, int kWidth>
OCTILE_DEVICE void multiply_from_registers(float* sums, const uint32_t (&rows)[4], uint64_t columns,
                                           bool adds) {
  using Shape = cute::tuple<cute::Int<64>, cute::Int<kWidth>, cute::Int<32 / sizeof(Rows)>>;
  using Atom = decltype(gmma::rs_op_selector<Rows, Columns, float, Shape>());
  call_atom<Atom>(sums, rows, columns, adds, std::make_index_sequence<kWidth / 2>());
}

}  // namespace octile
