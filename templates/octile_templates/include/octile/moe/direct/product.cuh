// A warp's share of a direct kernel's tile: some K blocks of 16 rows, times one vector.
//
// The rows are MMA's, and four lanes share each. The vector's block is spread over the whole warp,
// four values to a lane, so the warp casts it in one step. MMA i of a block then takes the values
// of quad i as its column i, with zeros in the other columns.
#pragma once

#include "octile/cast/numerics.cuh"
#include "octile/cast/run.cuh"
#include "octile/common/bounded_loads.cuh"
#include "octile/common/half_mma.cuh"
#include "octile/formats/decoder.cuh"
#include "octile/moe/direct/params.hpp"
#include "octile/moe/route/sort.cuh"

namespace octile::direct {

// Where one of a tile's K blocks lies. A lane works that out for one block, and the warp then reads
// the blocks' places by shuffles.
struct Place {
  const char *weights, *scales;  // of the matrix's first row
  uint32_t values;               // the offset in the vectors, in bytes
  int columns;                   // from here to the end of K; 0 if there is no such block

  OCTILE_DEVICE Place of_lane(int lane) const {
    const auto pointer = [&](const char* own) {
      return reinterpret_cast<const char*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), lane));
    };
    return {pointer(weights), pointer(scales), 0, __shfl_sync(kAllLanes, columns, lane)};
  }
};

// If kPlain, the scales are float32 or packed, the first launch's input is bfloat16, and no warp
// has over kRunBlocks blocks.
template <bool kDown, class Format, bool kPlain>
class Product {
  using Decoder = typename Format::WarpDecoder;
  static constexpr int kPerByte = 8 / Format::kElementBits;
  static constexpr int kRowLoads = 2 / kPerByte;  // a lane's 16-byte loads of a row in each block
  static constexpr int kQuads = route::kBlock / 4 / 4;  // its words of FP8 there

 public:
  // `vector` is the row of the output.
  OCTILE_DEVICE Product(const Params& p, int first_row, int vector)
      : p_(p), row_(first_row + lane_index() / 4), vector_(vector) {
    const Matrices& m = p.matrices;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = row_ + half * p.lower_offset;
      row_offsets_[half] = opaque(row * m.row_stride + column_of(0) / kPerByte);
      scale_offsets_[half] = opaque((row >> m.scale_shift) * m.scale_row_stride);
    }
  }

  // Starts to load the weights of kRunBlocks of the tile's blocks, from `first` on, `step` apart.
  OCTILE_DEVICE void start(uint32_t first, uint32_t step) {
    const Matrices& m = p_.matrices;
    const route::Input& x = p_.x;
    uint32_t block = first + lane_index() * step, choice = vector_;
    const bool exists = block < p_.tile_blocks && (kPlain || lane_index() < kRunBlocks);
    if constexpr (kDown) {
      uint32_t slot = block;
      block = p_.blocks.take(slot), choice = vector_ * p_.choices.top_k.value + slot;
    }
    const int expert = exists ? route::expert_of(p_.choices, choice) : -1;
    count_ = uniform(32 - __clz(__ballot_sync(kAllLanes, expert >= 0)));
    const uint32_t column = block * route::kBlock;
    own_ = {m.data + expert * m.batch_stride + column / kPerByte,
            m.scale + expert * m.scale_batch_stride + block * m.scale_k_stride,
            column * input_bytes(), expert < 0 ? 0 : int(x.length - column)};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) load_weights(i, ring_[i]);

    if constexpr (kDown) {
      own_.values += choice * uint32_t(x.row_stride);
      if (p_.choice_weights.data && expert >= 0) factor_ = value_at(p_.choice_weights, choice);
      if (OCTILE_UNLIKELY(p_.bias.data)) add_biases(block == 0 ? expert : -1);
    } else if (is_cast() && expert >= 0) {
      factor_ = x.scale[token() * x.scale_row_stride + block * x.scale_k_stride];
    }
  }

  // Multiplies those blocks. Only this step reads the second launch's vectors.
  OCTILE_DEVICE void finish() {
    const int quad = lane_index() / 4, column = column_of(quad / 4) + quad % 4 * 4;
    const char* values = p_.x.data + (kDown ? 0 : token() * p_.x.row_stride);
    values = pinned(const_cast<char*>(values) + column * input_bytes());
    const auto load_values = [&](int index, Block& to) {
      const char* from = values + __shfl_sync(kAllLanes, own_.values, index);
      with_input_type([&](auto type) {
        if constexpr (sizeof type == 4) {
          to.values = load_tokens_before(column, to.columns, from);
        } else if constexpr (sizeof type == 2) {
          const uint2 two = load_two_words_before(column, to.columns, from);
          to.values = {two.x, two.y};
        } else {
          to.values = {load_word_before(column, to.columns, from)};
        }
      });
    };
#pragma unroll
    for (int i = 0; i < kDepth; ++i) load_values(i, ring_[i]);
#pragma unroll 1
    for (int index = 0; count_ > 0;) {
#pragma unroll
      for (Block& block : ring_) {
        multiply(block, __shfl_sync(kAllLanes, factor_, index));
        if (++index == count_) return;
        load_weights(index + kDepth - 1, block), load_values(index + kDepth - 1, block);
      }
    }
  }

  // Writes the warp's sums of the tile's rows.
  OCTILE_DEVICE void write(float (&to)[kTileRows]) const {
    const int half = lane_index() % 2;
    float sum =
        (half ? sums_[1] : sums_[0]) + __shfl_xor_sync(kAllLanes, half ? sums_[0] : sums_[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (lane_index() % 4 < 2) to[half * 8 + lane_index() / 4] = sum;
  }

 private:
  // What a lane holds of one K block. Past the end of K, that is zeros.
  struct Block {
    int columns;
    uint4 weights[2][kRowLoads];
    uint32_t scale_bits[2];
    uint4 values;  // four of the vector's, as stored
  };

  // A lane has two parts of 16 columns in a block. Four lanes load 64 bytes of a row side by side.
  static OCTILE_DEVICE int column_of(int part) {
    return lane_index() % 4 * 16 * kPerByte + part * (kRowLoads == 1 ? 16 : 64);
  }

  OCTILE_DEVICE int token() const { return p_.choices.top_k.divide(vector_); }
  OCTILE_DEVICE int input_type() const {
    return kDown ? OCTILE_FLOAT32 : kPlain ? OCTILE_BFLOAT16 : p_.x.dtype;
  }
  OCTILE_DEVICE bool is_cast() const { return input_type() > OCTILE_FLOAT32; }
  OCTILE_DEVICE int input_bytes() const {
    return is_cast() ? 1 : input_type() == OCTILE_FLOAT32 ? 4 : 2;
  }

  // The type is uint8_t for FP8.
  template <class Body>
  OCTILE_DEVICE void with_input_type(Body body) const {
    is_cast() ? body(uint8_t()) : with_type(input_type(), body);
  }

  OCTILE_DEVICE void load_weights(int index, Block& to) const {
    const Matrices& m = p_.matrices;
    const Scales layout = {nullptr,          0, 0, 0, m.scale_mx_stride, uint8_t(m.scale_type), 0,
                           m.scales_as_words};
    const Place place = own_.of_lane(index);
    to.columns = place.columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = place.weights + row_offsets_[half];
#pragma unroll
      for (int part = 0; part < kRowLoads; ++part)
        to.weights[half][part] = load_weights_before(column_of(part), to.columns, from + 64 * part);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = place.scales + scale_offsets_[half];
      to.scale_bits[half] = kPlain           ? load_word_before(0, to.columns, from)
                            : to.columns > 0 ? Format::load_scale_bits(layout, from, to.columns)
                                             : 0;
    }
  }

  // Returns the lane's four values, rounded to FP8, as float16. It multiplies their scale in.
  OCTILE_DEVICE uint2 cast_values(const Block& block, float& scale) const {
    if (is_cast()) {
      return p_.x.dtype == OCTILE_E5M2 ? to_halves<true>(block.values.x)
                                       : to_halves<false>(block.values.x);
    }
    float v[4];
    with_type(input_type(), [&](auto type) {
      cast::Run<decltype(type), 4> run;
      memcpy(run.words, &block.values, sizeof run.words);
      cast::unpack(run, v);
    });
    // Magnitudes order as their bits do, with NaN above all.
    const cast::E4m3Block factors(
        __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(cast::largest_magnitude(v)))));
#pragma unroll
    for (float& value : v) value = __fmul_rn(value, factors.ratio);
    scale *= factors.scale;
    return to_halves<false>(encode_quad<false>(v[0], v[1], v[2], v[3]));
  }

  OCTILE_DEVICE void multiply(const Block& block, float vector_scale) {
    const uint2 own = cast_values(block, vector_scale);
    const int type = p_.matrices.scale_type;
    uint32_t quads[2][kQuads];
    float scales[2], products[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = block.scale_bits[half];
      scales[half] =
          decoder_.decode(block.weights[half], kPlain ? bits : Format::scale_word(type, bits),
                          kPlain || type == kPackedScales, quads[half]);
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      multiply_quads<Decoder::kGivesE5m2>(products, quads[0][i], quads[1][i],
                                          lane_index() / 4 == i ? own : uint2{});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_[half] = fmaf(multiply_scales(scales[half], vector_scale),
                         products[2 * half] + products[2 * half + 1], sums_[half]);
    }
  }

  // Adds the bias of each lane's expert, unless that is -1. The lanes of a quad take turns.
  OCTILE_DEVICE void add_biases(int own_expert) {
#pragma unroll 1
    for (int first = 0; first < count_; first += 4) {
      const int expert = __shfl_sync(kAllLanes, own_expert, first + lane_index() % 4);
      const float factor = __shfl_sync(kAllLanes, factor_, first + lane_index() % 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t index = int64_t{expert} * p_.rows + row_ + half * p_.lower_offset;
        if (expert >= 0) sums_[half] = fmaf(factor, value_at(p_.bias, index), sums_[half]);
      }
    }
  }

  const Params& p_;
  const Decoder decoder_ = {};
  const uint32_t row_;                          // the first of the lane's two rows of weights
  const uint32_t vector_;                       // the row of the output
  uint32_t row_offsets_[2], scale_offsets_[2];  // in a matrix
  int count_;                                   // the blocks, without any dropped ones at the end
  Place own_;
  float factor_ = 1;  // the lane's block's routing weight, or its scale if the input is cast
  Block ring_[kDepth];
  float sums_[2] = {};
};

}  // namespace octile::direct
