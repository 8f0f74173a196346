// The expert layer for a few tokens, as two launches of matrix-vector products. There is no sort,
// no pipeline and no combine: a warp loads two rows of weights straight into registers.
//
// Each CTA first casts the launch's whole operand for itself. The first launch multiplies x by each
// chosen expert's gate_up. The second casts the activations, and treats a token's experts as one
// matrix with their K side by side, so its sums are the layer's result.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/direct/operand.cuh"

namespace octile::direct {

// A warp loads this many K blocks of two rows at once, and a lane loads one of their scales.
constexpr int kBatchBlocks = 16;
constexpr int kStepBlocks = 32 / route::kRunsPerBlock, kSteps = kBatchBlocks / kStepBlocks;

struct Batch {
  uint4 weights[kSteps][2];
  uint32_t scale_bits;
};

// Where a lane's 16 bytes lie in a step of a batch.
OCTILE_DEVICE int own_block(int step) {
  return kStepBlocks * step + lane_index() / route::kRunsPerBlock;
}
OCTILE_DEVICE int own_run() { return lane_index() % route::kRunsPerBlock; }

// sums += a * b, for 16 x 16 and 16 x 8 halves.
OCTILE_DEVICE void multiply_halves(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Dot products of two rows with the operand, over the 64 elements that four lanes hold. Each four
// lanes are a row of MMA's A and a column of its B, so the results lie on the diagonal.
OCTILE_DEVICE bool is_on_diagonal() { return lane_index() % 4 == lane_index() / 8; }

OCTILE_DEVICE float2 dot_products(const uint4 (&rows)[2], const uint4& low, const uint4& high) {
  const uint32_t first[] = {rows[0].x, rows[0].y, rows[0].z, rows[0].w};
  const uint32_t second[] = {rows[1].x, rows[1].y, rows[1].z, rows[1].w};
  const uint32_t operand[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t a[] = {cast::decode_pair(first[i], false), cast::decode_pair(second[i], false),
                          cast::decode_pair(first[i] >> 16, false),
                          cast::decode_pair(second[i] >> 16, false)};
    multiply_halves(sums, a, operand[2 * i], operand[2 * i + 1]);
  }
  return lane_index() & 4 ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
}

// A warp's piece of work: two neighbouring rows for one choice, or for one token if `kDown`.
template <bool kDown>
struct RowPair {
  const Params& p;
  uint32_t vector, row;

  OCTILE_DEVICE RowPair(const Params& p, uint32_t index) : p(p), vector(index) {
    row = 2 * p.pairs.take(vector);
  }

  static OCTILE_DEVICE int count(const Params& p) {
    return (kDown ? p.tokens : p.choices.count) * p.pairs.value;
  }
  OCTILE_DEVICE int blocks() const { return (kDown ? p.choices.top_k.value : 1) * p.blocks.value; }
  OCTILE_DEVICE int token() const { return kDown ? vector : p.choices.top_k.divide(vector); }

  OCTILE_DEVICE bool is_dropped(const Operand& operand) const {
    return !kDown && operand.experts[vector] < 0;
  }

  // A K block of the pair, within its expert's matrix. That is null past the end, or if dropped.
  struct Block {
    Matrix matrix;
    uint32_t index;
  };

  OCTILE_DEVICE Block locate(const Operand& operand, uint32_t block) const {
    const uint32_t slot = kDown ? p.blocks.divide(block) : 0;
    const uint32_t choice = kDown ? vector * p.choices.top_k.value + slot : vector;
    return {block < blocks() ? operand.matrices[choice] : Matrix{}, block - slot * p.blocks.value};
  }

  // The first row's weights at `offset` in a block, or null where there are none.
  OCTILE_DEVICE const char* weights_at(const Block& block, uint32_t offset) const {
    const uint32_t k = block.index * route::kBlock + offset;
    return block.matrix.data && k < p.depth ? block.matrix.data + (row * p.matrices.row_stride + k)
                                            : nullptr;
  }

  // The two halves of a warp take the two rows.
  OCTILE_DEVICE const char* scale_of(const Block& block) const {
    const Matrices& m = p.matrices;
    const uint32_t scale_row = (row + lane_index() / kBatchBlocks) >> m.scale_shift;
    return block.matrix.scale + (scale_row * m.scale_row_stride + block.index * m.scale_k_stride);
  }

  OCTILE_DEVICE void prefetch(const Operand& operand, int blocks) const {
#pragma unroll 1
    for (int index = lane_index() % kBatchBlocks; index < blocks; index += kBatchBlocks) {
      const Block block = locate(operand, index);
      if (block.matrix.data) prefetch_line(scale_of(block));
      const char* weights = weights_at(block, lane_index() / kBatchBlocks * 64);
      if (weights) prefetch_line(weights), prefetch_line(weights + p.matrices.row_stride);
    }
  }

  // Starts to load the blocks from `first` on.
  OCTILE_DEVICE Batch load(const Operand& operand, int first) const {
    Batch batch = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const char* from = weights_at(locate(operand, first + own_block(i)), own_run() * route::kRun);
      if (!from) continue;
      batch.weights[i][0] = cast::load_once(from, kEvictFirst);
      batch.weights[i][1] = cast::load_once(from + p.matrices.row_stride, kEvictFirst);
    }
    const Block scaled = locate(operand, first + lane_index() % kBatchBlocks);
    if (scaled.matrix.data)
      batch.scale_bits = load_scale_bits(p.matrices.scale_type, scale_of(scaled));
    return batch;
  }

  // Only the lanes on the diagonal get true sums.
  OCTILE_DEVICE void multiply(const Operand& operand, int first, const Batch& batch,
                              float2& sums) const {
    // Blocks past the end have zero weights, and read the token's last block again.
    const auto operand_block = [&](int block) {
      return token() * blocks() + smaller(first + block, blocks() - 1);
    };
    const float scale = decode_scale(p.matrices.scale_type, batch.scale_bits) *
                        operand.scales[operand_block(lane_index() % kBatchBlocks)];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int run = operand_block(own_block(i)) * route::kRunsPerBlock + own_run();
      const float2 products = dot_products(batch.weights[i], operand.low[run], operand.high[run]);
      sums.x = fmaf(__shfl_sync(kAllLanes, scale, own_block(i)), products.x, sums.x);
      sums.y = fmaf(__shfl_sync(kAllLanes, scale, own_block(i) + kBatchBlocks), products.y, sums.y);
    }
  }

  OCTILE_DEVICE void store(const Operand& operand, float2 sums) const {
    if (!is_on_diagonal()) sums = {};
    const int top_k = p.choices.top_k.value;
    for (int slot = lane_index(); kDown && p.down_bias.data && slot < top_k; slot += 32) {
      const int choice = vector * top_k + slot, expert = operand.experts[choice];
      if (expert < 0) continue;
      const int64_t first = int64_t{expert} * 2 * p.pairs.value + row;
      sums.x = fmaf(operand.factors[choice], value_at(p.down_bias, first), sums.x);
      sums.y = fmaf(operand.factors[choice], value_at(p.down_bias, first + 1), sums.y);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
    }
    if (lane_index() >= 2) return;
    const float sum = lane_index() ? sums.y : sums.x;
    if constexpr (kDown) {
      with_type(p.out.dtype, [&](auto type) {
        static_cast<decltype(type)*>(p.out.data)[vector * p.out.row_stride + row + lane_index()] =
            decltype(type)(sum);
      });
    } else {
      static_cast<cast::bfloat16*>(
          p.gate_up.data)[vector * 2 * p.gate_up.inner + row + lane_index()] =
          cast::bfloat16(sum * operand.factors[vector]);
    }
  }
};

template <bool kDown, int kThreads, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  using Pair = RowPair<kDown>;
  const int pairs = Pair::count(p), warps = gridDim.x * (kThreads / 32);
  const int first = threadIdx.x / 32 * gridDim.x + blockIdx.x;  // so that SMs get equal shares
  const Operand operand((kDown ? p.choices.count : p.tokens) * p.blocks.value);
  const auto first_batch = [&] {
    return first < pairs ? Pair(p, first).load(operand, 0) : Batch{};
  };
  // The first weights are on their way while the operand is cast: into registers, or into L2 where
  // the activation needs those.
  Batch batch;
  if constexpr (kDown) {
    // The first launch released this one only after its own wait, so the ids are there.
    operand.read_choices(p.choices, p.matrices, p.output_weights);
    for (int index = first, left = p.prefetch_blocks; index < pairs && left > 0; index += warps) {
      const Pair pair(p, index);
      pair.prefetch(operand, smaller(left, pair.blocks()));
      left -= pair.blocks();
    }
    wait_for_previous_kernel();
    release_next_kernel();
    operand.cast_activations(p);
    batch = first_batch();
  } else {
    wait_for_previous_kernel();
    release_next_kernel();
    operand.read_choices(p.choices, p.matrices, p.input_weights);
    batch = first_batch();
    operand.cast_tokens(p);
  }
  float2 sums = {};
  for (int index = first, block = 0; index < pairs;) {
    const Pair pair(p, index);
    if (!pair.is_dropped(operand)) pair.multiply(operand, block, batch, sums);
    block += kBatchBlocks;
    const bool is_done = block >= pair.blocks() || pair.is_dropped(operand);
    if (is_done) index += warps, block = 0;
    if (index < pairs) batch = Pair(p, index).load(operand, block);
    if (is_done) pair.store(operand, sums), sums = {};
  }
}

}  // namespace octile::direct
