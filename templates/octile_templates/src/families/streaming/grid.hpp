// One launch of the streaming kernel: its CTAs and warps, and the time that they take.
#pragma once

#include "families/cost_terms.hpp"
#include "families/streaming/variant.hpp"
#include "octile/gemm/streaming/params.hpp"

namespace octile::streaming {

// The fewest workers that take `count` pieces in as few rounds as `most` would.
inline int fewest_workers(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

struct Grid {
  const Variant& variant;
  int row_tiles, token_tiles;
  int tokens;         // of a tile
  int chunks, slots;  // a CTA multiplies all chunks of `slots` matrices
  int slot_warps, warps;

  Grid(const Variant& variant, int rows, int k, int token_tiles, int tokens = 1, int slots = 1)
      : variant(variant),
        row_tiles(ceil_div(rows, variant.tile_rows)),
        token_tiles(token_tiles),
        tokens(tokens),
        chunks(ceil_div(k, formats::kChunk)),
        slots(slots) {
    const int side_by_side = fewest_workers(slots, variant.warps);
    slot_warps = fewest_workers(chunks, variant.warps / side_by_side);
    warps = side_by_side * slot_warps;
  }

  // A CTA multiplies each of its slots `passes` times in the mean, which is less than once if
  // choices are dropped. They read `matrices` different ones.
  double estimate_us(const WeightForm& weight, double passes, double matrices, int sm_count,
                     const Device& device) const {
    const LayerCosts& c = layer_costs(weight.format);
    const double ctas_per_sm = 1.0 * row_tiles * token_tiles / sm_count;
    const double rows = variant.tile_rows;
    const double decoded = rows * (weight.has_zero_points ? c.streaming_zero_point_slowdown : 1);
    const double chunk_us =
        decoded * c.streaming_chunk_us_per_row + tokens / 8.0 * c.streaming_chunk_us_per_tokens;
    const double busy =
        std::ceil(ctas_per_sm) * (passes * slots * chunks * chunk_us + warps * c.streaming_warp_us);
    // A warp waits for memory once for each `depth` chunks, and an SM has only so many warps.
    const double waves = std::ceil(ctas_per_sm / (variant.resident_warps / warps));
    const double turns = ceil_div(slots, warps / slot_warps) * ceil_div(chunks, slot_warps);
    const double turn_us =
        c.streaming_load_latency_us / variant.depth + decoded * c.streaming_latency_us_per_row;
    const double chain = waves * (c.streaming_cta_latency_us +
                                  warps * c.streaming_latency_us_per_warp + turns * turn_us);
    const double rereads = larger(passes * token_tiles * slots - matrices, 0.0);
    const double bytes = row_tiles * rows * chunks * weight.chunk_bytes() *
                         (matrices + rereads * c.streaming_reread_share);
    const double memory = bytes / (c.streaming_memory_share * device.memory_bytes_per_us);
    return combined_us(busy, chain, memory);
  }

  void launch(Params params, int x_dtype, bool dependent, void* stream) const {
    params.slot_warps = Divisor::of(slot_warps);
    launch_kernel(variant.kernels[params.weight.zero_points.data != nullptr][x_dtype],
                  {dim3(row_tiles, token_tiles), 32 * warps,
                   shared_bytes(warps, tokens, variant.tile_rows), 1, dependent, stream},
                  params);
  }
};

// Why no streaming instance can run under these options, or null.
inline const char* options_reason(bool batch_invariant, bool limits_sms) {
  if (batch_invariant)
    return "it adds in another order than the mixed instances, so it can't be batch_invariant";
  return limits_sms ? "it has a CTA for each tile, so it can't keep to sm_limit" : nullptr;
}

}  // namespace octile::streaming
