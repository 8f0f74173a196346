// The time of a mixed instance. Its CTAs run in waves, and a wave lasts about as long as the
// longest of an SM's work, one CTA's waits, and memory's time.
#include "families/mixed/mixed.hpp"

namespace octile::mixed {
namespace {

// One tile's times. An SM's CTAs take turns at `busy`, and each waits out `chain` by itself.
struct TileTime {
  double busy = 0, chain = 0;
};

// One chunk of K, for all of a tile's rows. A WGMMA runs beside the decoding after a short hold,
// whereas mma.sync takes the same issue slots, so its time counts as decoding.
TileTime chunk_time(const Problem& p, const GemmInstance& instance, int tokens) {
  const LayerCosts& c = layer_costs(p.b.format);
  const bool casts = instance.casts();
  const Variant& variant = variant_of(instance);
  const int warpgroups = warpgroups_of(instance), width = variant.width_for(tokens);
  const double rows = instance.tile_n, products = rows * width * formats::kChunk;
  const double token_bytes = element_bytes(instance.a_dtype);
  double decode = rows * (casts ? c.mixed_chunk_us_per_row_cast : c.mixed_chunk_us_per_row);
  if (p.b.has_zero_points) decode *= c.mixed_zero_point_slowdown;
  decode += warpgroups * c.mixed_chunk_us_per_warpgroup;
  double multiply = 0;
  if (width <= variant.mma_tokens) {
    decode += products / c.mixed_mma_products_per_us;
  } else {
    decode += rows * token_bytes * c.mixed_hold_us_per_row;
    multiply = products / (casts ? c.mixed_products_per_us_cast : c.mixed_products_per_us);
  }
  const double load = (rows * p.b.chunk_bytes() + tokens * formats::kChunk * token_bytes) /
                      c.mixed_loaded_bytes_per_us;
  const double longest = larger(multiply, larger(decode, load));

  const double awaited = variant.pending ? c.mixed_awaited_share_pending : c.mixed_awaited_share;
  const double turn = c.mixed_chunk_latency_us +
                      (awaited * multiply + c.mixed_awaited_decoding_share * decode) / warpgroups;
  // A stage is refilled only after its use.
  const double refill = c.mixed_load_latency_us / (memory_of(instance, p.b).stages - 1);
  const bool gathers = p.gathers && !gathers_in_cast(p, instance);
  const double gather =
      gathers * tokens * (casts ? c.mixed_gather_us_per_token_cast : c.mixed_gather_us_per_token);
  return {longest + c.mixed_exposed_share * (multiply + decode + load - longest),
          soft_maximum(soft_maximum(turn, refill), gather)};
}

TileTime tile_time(const Problem& p, const GemmInstance& instance, int tokens, int splits) {
  const LayerCosts& c = layer_costs(p.b.format);
  const TileTime chunk = chunk_time(p, instance, tokens);
  const double chunks = ceil_div(ceil_div(p.k, formats::kChunk), splits);
  const double outputs_per_us = kEpilogues[p.epilogue].activates ? c.mixed_gated_outputs_per_us
                                : instance.casts()               ? c.mixed_outputs_per_us_cast
                                                                 : c.mixed_outputs_per_us;
  const int width = variant_of(instance).width_for(tokens);
  const double store = instance.tile_n * width *
                       (1 / (splits * outputs_per_us) + (splits > 1) * c.mixed_split_us_per_output);
  const double spare = 1 + (instance.tile_m - width) * c.mixed_penalty_per_spare_token;
  return {spare * (chunks * chunk.busy + store +
                   warpgroups_of(instance) * c.mixed_tile_us_per_warpgroup),
          spare * (chunks * chunk.chain + store + c.mixed_tile_latency_us)};
}

// A launch in which `held` tiles run at once. `tile` is their mean, and `a_rows` are read.
double launch_us(const Problem& p, const GemmInstance& instance, const TileTime& tile, double tiles,
                 double held, double a_rows, const Device& device) {
  const LayerCosts& c = layer_costs(p.b.format);
  const int ctas_per_sm = variant_of(instance).ctas_per_sm;
  const double weights = 1.0 * p.batch * p.n * ceil_div(p.k, formats::kChunk) * p.b.chunk_bytes();
  const double input = a_rows * p.k * element_bytes(instance.a_dtype);
  const double output = 2.0 * p.m * p.n / kEpilogues[p.epilogue].parts;
  const double rows_in_flight = memory_of(instance, p.b).stages * instance.tile_n * ctas_per_sm;
  const double memory = (weights + input + output) *
                        (1 + rows_in_flight * c.mixed_penalty_per_row) /
                        (c.mixed_memory_share * device.memory_bytes_per_us);
  const auto wave_us = [&](double count, double stacked) {
    const double on_an_sm = std::ceil(count * ctas_per_sm / held) + stacked;
    return combined_us(smaller<double>(on_an_sm, ctas_per_sm) * tile.busy, tile.chain,
                       memory * count / tiles);
  };
  // A layer's CTAs draw their later tiles from a counter, which spreads them less evenly.
  const double full_waves = std::ceil(tiles / held) - 1;
  const double stacked = p.groups_rows() && full_waves > 0 ? c.mixed_stacked_tiles : 0;
  const double cast =
      c.mixed_cast_us + 3 * input / (c.mixed_cast_memory_share * device.memory_bytes_per_us);
  return instance.casts() * cast + full_waves * wave_us(held, 0) +
         wave_us(tiles - full_waves * held, stacked);
}

}  // namespace

std::optional<double> Family::own_estimate_us(const Problem& p, const GemmInstance& instance,
                                              const Settings& s, const Device& device) const {
  const LayerCosts& c = layer_costs(p.b.format);
  const double tiles = most_tiles(p, instance.tile_m, instance.tile_n);
  const double held =
      clusters_held(s.splits, variant_of(instance).ctas_per_sm, s.sm_count, p.limits_sms, device);
  TileTime tile = tile_time(p, instance, smaller(p.m, instance.tile_m), s.splits);
  // A short last tile of tokens saves time only where SMs take several tiles.
  if (const int rest = p.m % instance.tile_m; rest && tiles > held) {
    const TileTime last = tile_time(p, instance, rest, s.splits);
    const double share = (1 - held / tiles) / ceil_div(p.m, instance.tile_m);
    tile.busy += share * (last.busy - tile.busy), tile.chain += share * (last.chain - tile.chain);
  }
  const double exchange = c.mixed_split_us + s.splits * c.mixed_split_us_per_part;
  return c.mixed_launch_us + (s.splits > 1) * std::ceil(tiles / held) * exchange +
         launch_us(p, instance, tile, tiles, held, p.m, device);
}

double Family::layer_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                        const Settings& settings, const Device& device) const {
  const LayerCosts& c = layer_costs(p.b.format);
  TileTime tile;
  double token_tiles = 0;
  for (const int rows : likely_rows(p, layer.tokens)) {
    const int count = ceil_div(rows, instance.tile_m);
    const TileTime each = tile_time(p, instance, ceil_div(rows, count), 1);
    tile.busy += count * each.busy, tile.chain += count * each.chain, token_tiles += count;
  }
  tile.busy /= token_tiles, tile.chain /= token_tiles;
  token_tiles *= 1.0 * p.batch / kLikelyRows;
  // A few experts are far more popular than the likely rows tell, and need more tiles.
  if (layer.tokens > instance.tile_m)
    token_tiles += c.mixed_spilled_share * smaller<double>(1.0 * p.m / instance.tile_m, p.batch);
  const double tiles = token_tiles * ceil_div(p.n, instance.tile_n);
  const double held = settings.sm_count * (p.limits_sms ? 1 : variant_of(instance).ctas_per_sm);
  const double a_rows = p.gathers && !gathers_in_cast(p, instance) ? layer.tokens : p.m;
  // The number of tiles differs from call to call, which blurs the edges of the waves.
  const double spread = layer.tokens > 1 ? c.mixed_tile_count_spread : 0;
  double us = 0;
  for (const double step : {-1.5, -0.5, 0.5, 1.5})
    us += launch_us(p, instance, tile, tiles * std::exp(step * spread), held, a_rows, device) / 4;
  return c.mixed_layer_us + us;
}

}  // namespace octile::mixed
