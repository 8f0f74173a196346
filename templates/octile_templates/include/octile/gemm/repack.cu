#include "octile/common/dependent_launch.cuh"
#include "octile/gemm/repack.hpp"
#include "octile/host/device.hpp"

namespace octile {
namespace {

constexpr int kThreads = 256;

struct Repack {
  const float* from;
  float* to;
  int64_t from_row, from_k, from_matrix;
  int to_row, to_k, to_matrix;
  unsigned rows, k_blocks, count;
};

// A thread moves four K blocks of a row: half a sector of row-major scales, and coalesced stores.
__global__ void __launch_bounds__(kThreads) repack_kernel(const Repack r) {
  release_next_kernel();
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  const unsigned quads = ceil_div(r.k_blocks, 4);
  const unsigned row = index % r.rows, first = index / r.rows % quads * 4;
  const unsigned matrix = index / r.rows / quads;
  wait_for_previous_kernel();
  if (index >= r.count) return;
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned block = smaller(first + i, r.k_blocks - 1);
    values[i] = r.from[matrix * r.from_matrix + row * r.from_row + block * r.from_k];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < r.k_blocks) {
      r.to[matrix * r.to_matrix + row * r.to_row + (first + i) * r.to_k] = values[i];
    }
  }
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
                    static_cast<unsigned>(k_blocks),
                    static_cast<unsigned>(shape.matrices * shape.rows * ceil_div(k_blocks, 4))};
  launch_kernel(reinterpret_cast<const void*>(repack_kernel),
                {dim3(ceil_div(r.count, kThreads)), kThreads, 0, 1, dependent, stream}, &r);
  operand.scale = r.to;
  operand.scale_row_stride = r.to_row;
  operand.scale_k_stride = r.to_k;
  operand.scale_batch_stride = r.to_matrix;
}

}  // namespace octile
