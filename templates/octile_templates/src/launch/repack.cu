#include "host/device.hpp"
#include "launch/convert.hpp"
#include "octile/common/dependent_launch.cuh"

namespace octile {
namespace {

constexpr int kSide = 32, kWarps = 8, kSectorScales = 8;

struct Repack {
  Scales from;
  ScaleTarget to;
  unsigned rows, k_blocks;
};

// A square goes through shared memory, so that lanes run along the contiguous side of both layouts.
// Behind a GEMM all CTAs land on the first few SMs that come free, where scattered accesses queue.
__global__ void __launch_bounds__(kSide* kWarps) repack_kernel(const Repack r) {
  __shared__ float square[kSide][kSide + 1];
  release_next_kernel();
  const unsigned down = ceil_div(r.rows, kSide), across = ceil_div(r.k_blocks, kSide);
  const unsigned first_row = blockIdx.x % down * kSide;
  const unsigned first_block = blockIdx.x / down % across * kSide;
  const unsigned matrix = blockIdx.x / down / across;
  const auto for_each = [&](bool along_k, auto visit) {
#pragma unroll
    for (int i = 0; i < kSide / kWarps; ++i) {
      const unsigned lane = threadIdx.x % kSide, line = threadIdx.x / kSide + i * kWarps;
      const unsigned row = along_k ? line : lane, block = along_k ? lane : line;
      const bool inside = first_row + row < r.rows && first_block + block < r.k_blocks;
      visit(i, inside, square[row][block], first_row + row, first_block + block);
    }
  };
  const auto source = [&](unsigned row, unsigned block) {
    return r.from.of_row(matrix, row) + block * r.from.k_stride;
  };
  const bool reads_along_k = r.from.k_stride < r.from.row_stride;
  for_each(reads_along_k, [&](int, bool inside, float&, unsigned row, unsigned block) {
    if (inside && threadIdx.x % kSectorScales == 0) prefetch_line(source(row, block));
  });
  wait_for_previous_kernel();
  float values[kSide / kWarps];
  const auto load_all = [&](auto load) {
    for_each(reads_along_k, [&](int i, bool inside, float&, unsigned row, unsigned block) {
      values[i] = inside ? load(source(row, block)) : 0;
    });
  };
  if (r.from.as_words) {
    load_all([](const char* from) { return *reinterpret_cast<const float*>(from); });
  } else {
    load_all([&](const char* from) { return load_scale(r.from, from); });
  }
  for_each(reads_along_k, [&](int i, bool, float& cell, unsigned, unsigned) { cell = values[i]; });
  __syncthreads();
  for_each(r.to.k_stride == 1, [&](int, bool, float& cell, unsigned row, unsigned block) {
    if (row >= r.rows || block >= r.k_blocks) return;
    static_cast<float*>(
        r.to.data)[matrix * r.to.batch_stride + row * r.to.row_stride + block * r.to.k_stride] =
        cell;
  });
}

}  // namespace

void copy_scales(const Scales& from, const ScaleShape& shape, const ScaleTarget& to, bool dependent,
                 void* stream) {
  const Repack r = {from, to, static_cast<unsigned>(shape.rows),
                    static_cast<unsigned>(shape.k_blocks)};
  const int64_t squares =
      shape.matrices * ceil_div(shape.rows, kSide) * ceil_div(shape.k_blocks, kSide);
  launch_kernel(reinterpret_cast<const void*>(repack_kernel),
                {dim3(squares), kSide * kWarps, 0, 1, dependent, stream}, r);
}

}  // namespace octile
