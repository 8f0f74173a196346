#include "host/device.hpp"
#include "launch/repack.hpp"
#include "octile/common/dependent_launch.cuh"

namespace octile {
namespace {

constexpr int kSide = 32, kWarps = 8, kSectorScales = 8;

struct Repack {
  const float* from;
  float* to;
  int64_t from_row, from_k, from_matrix;
  int to_row, to_k, to_matrix;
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
    return r.from + matrix * r.from_matrix + row * r.from_row + block * r.from_k;
  };
  const bool reads_along_k = r.from_k < r.from_row;
  for_each(reads_along_k, [&](int, bool inside, float&, unsigned row, unsigned block) {
    if (inside && threadIdx.x % kSectorScales == 0) prefetch_line(source(row, block));
  });
  wait_for_previous_kernel();
  float values[kSide / kWarps];
  for_each(reads_along_k, [&](int i, bool inside, float&, unsigned row, unsigned block) {
    values[i] = inside ? *source(row, block) : 0;
  });
  for_each(reads_along_k, [&](int i, bool, float& cell, unsigned, unsigned) { cell = values[i]; });
  __syncthreads();
  for_each(r.to_k == 1, [&](int, bool inside, float& cell, unsigned row, unsigned block) {
    if (inside) r.to[matrix * r.to_matrix + row * r.to_row + block * r.to_k] = cell;
  });
}

}  // namespace

void repack_scales(octile_operand& operand, const ScaleShape& shape, ScaleOrder order, void* packed,
                   bool dependent, void* stream) {
  // The workspace's limit keeps all of these within 32 bits.
  const int pitch = round_up(shape.rows, 4), k_blocks = shape.k_blocks;
  const Repack r = {operand.scale,
                    static_cast<float*>(packed),
                    operand.scale_row_stride,
                    operand.scale_k_stride,
                    operand.scale_batch_stride,
                    order == kAlongRows ? 1 : k_blocks,
                    order == kAlongRows ? pitch : 1,
                    pitch * k_blocks,
                    static_cast<unsigned>(shape.rows),
                    static_cast<unsigned>(k_blocks)};
  const int64_t squares = shape.matrices * ceil_div(shape.rows, kSide) * ceil_div(k_blocks, kSide);
  launch_kernel(reinterpret_cast<const void*>(repack_kernel),
                {dim3(squares), kSide * kWarps, 0, 1, dependent, stream}, r);
  operand.scale = r.to;
  operand.scale_row_stride = r.to_row;
  operand.scale_k_stride = r.to_k;
  operand.scale_batch_stride = r.to_matrix;
}

}  // namespace octile
