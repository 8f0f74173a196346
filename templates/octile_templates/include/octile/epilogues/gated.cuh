// The epilogue policy that applies a gated activation and casts the result to e4m3 by (1, 128).
// A thread holds the gate and up of the same elements, and four lanes hold a whole block of a row.
#pragma once

#include "octile/epilogues/activations.cuh"
#include "octile/gemm/tuned/pipeline.cuh"

namespace octile::epilogues {

using namespace tuned;

// Stands in for DeferredTile in an epilogue that leaves no stores to the next tile's K loop.
struct NothingDeferred {
  static constexpr int kSlots = 1;  // the K loop always peels its first block

  template <class... Arguments>
  OCTILE_DEVICE void stage(const Arguments&...) const {}
  template <class... Arguments>
  OCTILE_DEVICE void send(const Arguments&...) const {}
  template <class... Arguments>
  OCTILE_DEVICE void flush(const Arguments&...) const {}
};

// Each of four lanes has two bytes of each of four groups of 8 columns: groups 0 and 1 in `low`,
// 2 and 3 in `high`. Lane q gets all 8 bytes of group q.
OCTILE_DEVICE uint2 transpose_in_quad(uint32_t low, uint32_t high) {
  const bool upper = lane_index() & 2, odd = lane_index() & 1;
  const uint32_t swapped = __shfl_xor_sync(kAllLanes, upper ? low : high, 2);
  const uint32_t first = upper ? swapped : low, second = upper ? high : swapped;
  const uint32_t theirs =
      __shfl_xor_sync(kAllLanes, __byte_perm(first, second, odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(first, theirs, odd ? 0x3254 : 0x5410),
          __byte_perm(second, theirs, odd ? 0x3276 : 0x7610)};
}

// Each of four lanes has one word of each of four groups of 8 columns. Lane q gets those of group
// q.
OCTILE_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low | distance;
      const uint32_t theirs =
          __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? theirs : words[low];
      words[high] = upper ? words[high] : theirs;
    }
  }
}

template <class C>
struct Gated {
  static constexpr int kValues = C::kColumns / 2;

  const GatedOutput& out;
  int warp;
  NothingDeferred deferred;

  OCTILE_DEVICE Gated(const Maps&, const Fusion& fusion, int warp) : out(fusion.gate), warp(warp) {}

  OCTILE_DEVICE void prepare(const Params&) const {}
  OCTILE_DEVICE void begin(const Params&, const Work&) const {}

  OCTILE_DEVICE void store(const Params& p, const Work& work, unsigned,
                           Accumulators<C>& accumulators) const {
    const int strip = strip_row<C>(warp, 0);
    if (strip >= work.rows || work.n >= p.n) return;
    if (OCTILE_UNLIKELY(p.out.scales_channels)) {
      scale_channels(p, work, 0, accumulators[0]);
      scale_channels(p, work, C::kColumns, accumulators[1]);
    }
    float gates[kValues], ups[kValues];
    round_to_bfloat16(accumulators[0], gates);
    round_to_bfloat16(accumulators[1], ups);
    if (OCTILE_UNLIKELY(out.bias.data)) {
      add_bias(p, work, 0, gates);
      add_bias(p, work, C::kColumns, ups);
    }
    if (OCTILE_UNLIKELY(p.out.data)) {
      store_product(p, work, strip + lane_index() / 4, 0, gates);
      store_product(p, work, strip + lane_index() / 4, out.inner, ups);
    }
    activations::activate(out.activation, gates, ups);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row(work, strip + lane_index() / 4 + 8 * half, gates + 2 * half);
    }
  }

 private:
  // Rounds to bfloat16, as an unfused GEMM's store does, so that every plan gives the same bits.
  static OCTILE_DEVICE void round_to_bfloat16(const float (&accumulators)[kValues],
                                              float (&rounded)[kValues]) {
    cast::unpack(cast::pack<cast::bfloat16>(accumulators), rounded);
  }

  // Sets each value to combine(value, term(its row of b)), in a chunk that starts at
  // `first_column`.
  template <class Term, class Combine>
  static OCTILE_DEVICE void apply_per_column(const Params& p, int first_column,
                                             float (&values)[kValues], Term term, Combine combine) {
    float spans[C::kColumns / 32];
#pragma unroll
    for (int span = 0; span < C::kColumns / 32; ++span) {
      spans[span] = term(b_row<C>(p, first_column + 32 * span + lane_index()));
    }
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const int column = i / 2 * 8 + i % 2, index = i / 2 * 4 + i % 2;
      const float own =
          __shfl_sync(kAllLanes, spans[column / 32], column % 32 + lane_index() % 4 * 2);
      values[index] = combine(values[index], own);
      values[index + 2] = combine(values[index + 2], own);
    }
  }

  OCTILE_DEVICE void scale_channels(const Params& p, const Work& work, int first_column,
                                    float (&values)[kValues]) const {
    apply_per_column(
        p, work.n + first_column, values,
        [&](int row) { return load_scale(p.b.scales, channel_scale(p, work.batch, row)); },
        [](float value, float scale) { return fmaf(value, scale, 0); });
  }

  OCTILE_DEVICE void add_bias(const Params& p, const Work& work, int first_column,
                              float (&values)[kValues]) const {
    apply_per_column(
        p, work.n + first_column, values,
        [&](int row) { return value_at(out.bias, int64_t{work.batch} * p.n + row); },
        [](float value, float bias) { return __fadd_rn(value, bias); });
  }

  // Training keeps the gate and up for its backward pass, as a contiguous bfloat16 matrix. This
  // stores one of the two, whose columns there start at `offset`.
  OCTILE_DEVICE void store_product(const Params& p, const Work& work, int first_row, int offset,
                                   const float (&values)[kValues]) const {
    const auto pairs = cast::pack<cast::bfloat16>(values);
    const int first = work.n / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half, columns = row < work.rows ? out.inner - first : 0;
      auto* to = static_cast<cast::bfloat16*>(p.out.data) + int64_t{work.m + row} * p.n + offset +
                 first + lane_index() % 4 * 8;
#pragma unroll
      for (int span = 0; span < C::kColumns / 32; ++span) {
        uint32_t words[4];
#pragma unroll
        for (int group = 0; group < 4; ++group)
          words[group] = pairs.words[8 * span + 2 * group + half];
        transpose_in_quad(words);
        store_vector_if(32 * span < columns, to + 32 * span,
                        {words[0], words[1], words[2], words[3]});
      }
    }
  }

  // Casts and stores one row, whose values are the first two of every four.
  OCTILE_DEVICE void store_row(const Work& work, int row, const float* values) const {
    float own[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) own[i] = values[i / 2 * 4 + i % 2];
    const cast::E4m3Block block(cast::largest_among<4>(cast::largest_magnitude(own), 4));
#pragma unroll
    for (float& value : own) value = __fmul_rn(value, block.ratio);
    const auto bytes = cast::encode(own, false);

    const int first = work.n / 2, columns = row < work.rows ? out.inner - first : 0;
    uint8_t* to = out.data + int64_t{work.m + row} * out.inner + first + lane_index() % 4 * 8;
#pragma unroll
    for (int span = 0; span < C::kColumns / 32; ++span) {
      const uint2 group = transpose_in_quad(bytes.words[2 * span], bytes.words[2 * span + 1]);
      store_words_if(32 * span < columns, to + 32 * span, group);
    }
    store_word_if(columns > 0 && lane_index() % 4 == 0,
                  out.scales + int64_t{first / C::kColumns} * out.scale_pitch + work.m + row,
                  __float_as_uint(block.scale));
  }
};

}  // namespace octile::epilogues
