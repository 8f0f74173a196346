// One K block of a 64 x N product, on CuTe's WGMMA atoms.
#pragma once

#include "octile/common/wgmma.cuh"
#include "octile/gemm/tuned/config.cuh"

namespace octile::tuned {

constexpr int kStepK = 32;
constexpr int kSteps = kBlockK / kStepK;

using Fragments = uint32_t[kSteps][4];  // a thread's part of 64 rows, in registers

template <class C>
struct Wgmma {
  static constexpr int kValues = C::kColumns / 2;
  using A = std::conditional_t<C::kE5m2, cute::float_e5m2_t, cute::float_e4m3_t>;
  using Rows = std::conditional_t<C::kSwapped, cute::float_e4m3_t, A>;
  using Columns = std::conditional_t<C::kSwapped, A, cute::float_e4m3_t>;
  using Shape = cute::tuple<cute::Int<64>, cute::Int<C::kColumns>, cute::Int<kStepK>>;
  using Atom = decltype(gmma::ss_op_selector<Rows, Columns, float, Shape>());

  // Starts partial = rows * columns, with both operands in shared memory.
  static OCTILE_DEVICE void start(float (&partial)[kValues], uint32_t rows, uint32_t columns) {
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t along = step * kStepK / 16;
      multiply(partial, descriptor(rows + along), descriptor(columns + along),
               step == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One,
               std::make_index_sequence<kValues>());
    }
    cute::warpgroup_commit_batch();
  }

  // Does the same with the rows in registers.
  static OCTILE_DEVICE void start(float (&partial)[kValues], Fragments& rows, uint32_t columns) {
    pin(partial);
#pragma unroll
    for (auto& step : rows) pin(step);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply_from_registers<Rows, Columns, C::kColumns>(
          partial, rows[step], descriptor(columns + step * kStepK / 16), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  template <int kStillRunning>
  static OCTILE_DEVICE void finish(float (&partial)[kValues]) {
    cute::warpgroup_wait<kStillRunning>();
    pin(partial);
  }

 private:
  template <size_t... I>
  static OCTILE_DEVICE void multiply(float (&partial)[kValues], uint64_t rows, uint64_t columns,
                                     gmma::ScaleOut keep, std::index_sequence<I...>) {
    Atom::fma(rows, columns, partial[I]..., keep);
  }
};

}  // namespace octile::tuned
