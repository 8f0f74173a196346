// The expert layer for a few tokens, as two launches of matrix-vector products. There is no sort,
// no pipeline and no combine: a warp loads two rows of weights straight into registers.
//
// Each CTA first casts the launch's whole operand for itself. The first launch multiplies x by each
// chosen expert's gate_up. The second casts the activations, and treats a token's experts as one
// matrix with their K side by side, so its sums are the layer's result.
#pragma once

#include "octile/common/dependent_launch.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/formats/decoder.cuh"
#include "octile/moe/direct/operand.cuh"

namespace octile::direct {

// A warp loads this many K blocks of two rows at once, and a lane loads one of their scales.
constexpr int kBatchBlocks = 16;

// In each step a lane loads 16 bytes of both rows: one run of 8-bit elements, or two of 4-bit ones.
template <class Format>
struct Batch {
  static constexpr int kRuns = 8 / Format::kElementBits,
                       kLanesPerBlock = route::kRunsPerBlock / kRuns;
  static constexpr int kStepBlocks = 32 / kLanesPerBlock, kSteps = kBatchBlocks / kStepBlocks;

  uint4 weights[kSteps][2];
  uint32_t scale_bits;

  static OCTILE_DEVICE int own_block(int step) {
    return kStepBlocks * step + lane_index() / kLanesPerBlock;
  }
  static OCTILE_DEVICE int own_run() { return lane_index() % kLanesPerBlock * kRuns; }
};

// Dot products of two rows with the operand from `run` on, over the elements that four lanes hold.
// Each four lanes are a row of MMA's A and a column of its B, so the results lie on the diagonal.
OCTILE_DEVICE bool is_on_diagonal() { return lane_index() % 4 == lane_index() / 8; }

template <bool kE5m2, int kQuads>
OCTILE_DEVICE float2 dot_products(const uint32_t (&rows)[2][kQuads], const Operand& operand,
                                  int run) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kQuads; i += 2) {
    const uint4 halves = (i % 4 ? operand.high : operand.low)[run + i / 4];
    multiply_quads<kE5m2>(sums, rows[0][i], rows[1][i], {halves.x, halves.y});
    multiply_quads<kE5m2>(sums, rows[0][i + 1], rows[1][i + 1], {halves.z, halves.w});
  }
  return lane_index() & 4 ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
}

// A warp's piece of work: two neighbouring rows for one choice, or for one token if `kDown`.
template <bool kDown, class Format>
struct RowPair {
  using Loaded = Batch<Format>;
  using Decoder = typename Format::WarpDecoder;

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

  // A K block of the pair, within its expert's matrix. The matrix is null past the last block, and
  // for a dropped choice.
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
    if (!block.matrix.data || k >= p.depth) return nullptr;
    return block.matrix.data + (row * p.matrices.row_stride + k / Loaded::kRuns);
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

  OCTILE_DEVICE uint32_t load_scale_of(const Block& block) const {
    const Matrices& m = p.matrices;
    const Scales layout = {nullptr,          0, 0, 0, m.scale_mx_stride, uint8_t(m.scale_type), 0,
                           m.scales_as_words};
    return Format::load_scale_bits(layout, scale_of(block), p.depth - block.index * route::kBlock);
  }

  // Starts to load the blocks from `first` on.
  OCTILE_DEVICE Loaded load(const Operand& operand, int first) const {
    Loaded batch = {};
#pragma unroll
    for (int i = 0; i < Loaded::kSteps; ++i) {
      const char* from = weights_at(locate(operand, first + Loaded::own_block(i)),
                                    Loaded::own_run() * route::kRun);
      if (!from) continue;
      batch.weights[i][0] = load_once(from, kEvictFirst);
      batch.weights[i][1] = load_once(from + p.matrices.row_stride, kEvictFirst);
    }
    const Block scaled = locate(operand, first + lane_index() % kBatchBlocks);
    if (scaled.matrix.data) batch.scale_bits = load_scale_of(scaled);
    return batch;
  }

  // Adds a batch's products to `sums`, which is valid only in the lanes on the diagonal.
  OCTILE_DEVICE void multiply(const Operand& operand, int first, const Loaded& batch,
                              float2& sums) const {
    // Blocks past the end have zero weights, and read the token's last block again.
    const auto operand_block = [&](int block) {
      return token() * blocks() + smaller(first + block, blocks() - 1);
    };
    const int type = p.matrices.scale_type;
    const uint32_t word = Format::scale_word(type, batch.scale_bits);
    const float operand_scale = operand.scales[operand_block(lane_index() % kBatchBlocks)];
#pragma unroll
    for (int i = 0; i < Loaded::kSteps; ++i) {
      const int block = Loaded::own_block(i);
      const auto of_row = [&](auto value, int half) {
        return __shfl_sync(kAllLanes, value, block + half * kBatchBlocks);
      };
      // A format that decodes needs its row's scale word before the MMAs. For the others, the lane
      // that loaded a scale multiplies it, and passes it on afterwards.
      uint32_t rows[2][4 * Loaded::kRuns];
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales[half] =
            Decoder().decode(&batch.weights[i][half], Format::kDecodes ? of_row(word, half) : word,
                             type == kPackedScales, rows[half]);
      }
      const int run = operand_block(block) * route::kRunsPerBlock + Loaded::own_run();
      const float2 products = dot_products<Decoder::kGivesE5m2>(rows, operand, run);
      const auto scale_of_row = [&](int half) {
        return Format::kDecodes ? multiply_scales(scales[half], of_row(operand_scale, 0))
                                : of_row(multiply_scales(scales[half], operand_scale), half);
      };
      sums.x = fmaf(scale_of_row(0), products.x, sums.x);
      sums.y = fmaf(scale_of_row(1), products.y, sums.y);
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
      store_output(p.out, vector, row + lane_index(), sum);
    } else {
      static_cast<cast::bfloat16*>(
          p.gate_up.data)[vector * p.gate_up.columns + row + lane_index()] =
          cast::bfloat16(sum * operand.factors[vector]);
    }
  }
};

template <bool kDown, class Format, int kThreads, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  using Pair = RowPair<kDown, Format>;
  const int pairs = Pair::count(p), warps = gridDim.x * (kThreads / 32);
  const int first = threadIdx.x / 32 * gridDim.x + blockIdx.x;  // this order gives SMs equal shares
  const Operand operand((kDown ? p.choices.count : p.tokens) * p.blocks.value);
  const auto first_batch = [&] {
    return first < pairs ? Pair(p, first).load(operand, 0) : Batch<Format>{};
  };
  // The first weights are loaded while the operand is cast. They go into registers, or into L2
  // where the activation needs the registers.
  Batch<Format> batch;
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
