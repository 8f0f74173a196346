// The time of a mixed instance: the longest of its SMs' work, a CTA's waits, and memory's time.
#include "families/mixed/mixed.hpp"

namespace octile::mixed {
namespace {

// One tile's times. An SM's CTAs take turns at `busy`, and each waits out `chain` by itself.
struct TileTime {
  double busy = 0, chain = 0;
};

TileTime tile_time(const Problem& p, const GemmInstance& instance, int tokens, int splits) {
  const LayerCosts& c = layer_costs(p.b.format);
  const bool casts = instance.casts();
  const Variant& variant = variant_of(instance);
  const double rows = instance.tile_n;
  const double width = variant.width_for(tokens);
  const double multiply = rows * width * formats::kChunk /
                          (casts ? c.mixed_products_per_us_cast : c.mixed_products_per_us);
  const double decode = rows * (casts ? c.mixed_chunk_us_per_row_cast : c.mixed_chunk_us_per_row);
  const double load =
      (rows * p.b.chunk_bytes() + tokens * formats::kChunk * element_bytes(instance.a_dtype)) /
      c.mixed_loaded_bytes_per_us;
  const double longest = larger(multiply, larger(decode, load));
  const double chunk = longest + c.mixed_exposed_share * (multiply + decode + load - longest);
  // A warpgroup decodes and multiplies in turn, and a stage is refilled only after its use.
  const double turn = c.mixed_chunk_latency_us + (multiply + decode) / warpgroups_of(instance);
  const double refill = c.mixed_load_latency_us / (memory_of(instance, p.b).stages - 1);
  const double chunks = ceil_div(ceil_div(p.k, formats::kChunk), splits);
  const double store =
      rows * width *
      (1 / (splits * c.mixed_outputs_per_us) + (splits > 1) * c.mixed_split_us_per_output);
  return {chunks * chunk + store, chunks * larger(turn, refill) + store + c.mixed_tile_latency_us};
}

// `tile` is the mean of the `tiles_per_sm` that the busiest SM takes. `a_rows` are read.
double total_us(const Problem& p, const GemmInstance& instance, const TileTime& tile,
                double tiles_per_sm, double a_rows, const Device& device) {
  const LayerCosts& c = layer_costs(p.b.format);
  const auto memory_us = [&](double bytes) {
    return bytes / (c.mixed_memory_share * device.memory_bytes_per_us);
  };
  const double weights = 1.0 * p.batch * p.n * ceil_div(p.k, formats::kChunk) * p.b.chunk_bytes();
  const double input = a_rows * p.k * element_bytes(instance.a_dtype);
  const double output = 2.0 * p.m * p.n / kEpilogues[p.epilogue].parts;
  const double waves = larger(tiles_per_sm / variant_of(instance).ctas_per_sm, 1.0);
  const double cast = instance.casts() ? c.mixed_cast_us + memory_us(3 * input) : 0;
  return cast + soft_maximum(soft_maximum(tiles_per_sm * tile.busy, waves * tile.chain),
                             memory_us(weights + input + output));
}

}  // namespace

std::optional<double> Family::own_estimate_us(const Problem& p, const GemmInstance& instance,
                                              const Settings& s, const Device& device) const {
  const LayerCosts& c = layer_costs(p.b.format);
  const int64_t tiles = most_tiles(p, instance.tile_m, instance.tile_n);
  const int64_t clusters =
      clusters_held(s.splits, variant_of(instance).ctas_per_sm, s.sm_count, p.limits_sms, device);
  const double tiles_per_sm = std::ceil(1.0 * tiles * variant_of(instance).ctas_per_sm / clusters);
  const TileTime tile = tile_time(p, instance, smaller(p.m, instance.tile_m), s.splits);
  return c.mixed_launch_us + (s.splits > 1) * ceil_div(tiles, clusters) * c.mixed_split_us +
         total_us(p, instance, tile, tiles_per_sm, p.m, device);
}

double Family::layer_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                        const Settings& settings, const Device& device) const {
  TileTime tile;
  double tiles = 0;
  for (const int rows : likely_rows(p, layer.tokens)) {
    const int count = ceil_div(rows, instance.tile_m);
    const TileTime each = tile_time(p, instance, ceil_div(rows, count), 1);
    tile.busy += count * each.busy, tile.chain += count * each.chain, tiles += count;
  }
  tile.busy /= tiles, tile.chain /= tiles;
  // SMs draw their tiles from a counter, so the last one ends about half a tile after the mean.
  const double mean =
      tiles / kLikelyRows * p.batch * ceil_div(p.n, instance.tile_n) / settings.sm_count;
  return layer_costs(p.b.format).mixed_layer_us + total_us(p, instance, tile,
                                                           larger(mean + 0.5, 1.0),
                                                           p.gathers ? layer.tokens : p.m, device);
}

}  // namespace octile::mixed
