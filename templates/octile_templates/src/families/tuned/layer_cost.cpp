// The time of a tuned instance in an expert layer. cost.cpp doesn't apply, since a layer's GEMMs
// draw their tiles from a counter, start behind the sort, and meet a router's uneven groups.
#include <cmath>

#include "families/tuned/tuned.hpp"

namespace octile::tuned {
namespace {

// The time of one tile that has `rows` valid rows.
double tile_us(const LayerCosts& c, const GemmInstance& instance, int rows, int k_blocks) {
  const Variant& variant = variant_of(instance);
  const double outputs = (variant.swapped ? instance.tile_m : round_up(rows, 64)) * instance.tile_n;
  const bool scales_columns = !variant.swapped && instance.granularities & k1x1;
  const double multiply = outputs * kBlockK / c.products_per_us *
                          (instance.gathers ? c.gather_slowdown : 1) *
                          (scales_columns ? c.column_scale_slowdown : 1);
  const double loaded_rows = 1.0 * rows / instance.cluster_n + instance.tile_n / instance.cluster_m;
  const double load = loaded_rows * kBlockK / c.loaded_bytes_per_us;
  return k_blocks * larger(larger(multiply, load), c.shortest_block_us) +
         outputs / (kEpilogues[instance.epilogue].activates ? c.gated_outputs_per_us
                                                            : c.plain_outputs_per_us);
}

// The mean tile count and time of one column of an expert's tiles.
struct Column {
  double tiles = 0, us = 0;
};

Column mean_column(const Problem& p, const GemmInstance& instance, int k_blocks, int most_rows) {
  const LayerCosts& c = layer_costs(p.b.format);
  const int height = instance.tile_m * instance.cluster_m;
  Column column;
  for (const int rows : likely_rows(p, most_rows)) {
    const int whole = (rows - 1) / height, last = smaller(rows - whole * height, instance.tile_m);
    column.tiles += (whole + 1.0) / kLikelyRows;
    column.us += (whole * tile_us(c, instance, instance.tile_m, k_blocks) +
                  tile_us(c, instance, last, k_blocks)) /
                 kLikelyRows;
  }
  return column;
}

// The time to move the weights, the input and the output, with `column_tiles` tiles for each
// expert.
double memory_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                 double column_tiles, const Device& device) {
  const LayerCosts& c = layer_costs(p.b.format);
  const double weights = p.b.bytes_per_element() * p.batch * p.n * p.k *
                         (1 + c.reread_penalty * (1 - 1 / column_tiles));
  const double input_and_output =
      1.0 * (p.gathers ? layer.tokens : p.m) * p.k + p.output_bytes_per_element() * p.m * p.n;
  return streaming_us(c, weights + input_and_output, device) *
         (1 + c.penalty_per_streamed_row * instance.tile_n * variant_of(instance).ctas_per_sm);
}

// Decoding is a long chain of instructions, so it matters how many CTAs hide each other's waits.
double decoding_gemm_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                        const Settings& settings, const Device& device) {
  const LayerCosts& c = layer_costs(p.b.format);
  const int ctas_per_sm = variant_of(instance).ctas_per_sm, rows = instance.tile_n;
  const int k_blocks = ceil_div(ceil_div(p.k, kBlockK), settings.splits);
  const double column_tiles = mean_column(p, instance, k_blocks, layer.tokens).tiles;
  const double tiles_per_sm =
      column_tiles * p.batch * ceil_div(p.n, rows) * settings.splits / settings.sm_count;
  const double waves = tiles_per_sm / ctas_per_sm, outputs = instance.tile_m * rows;

  const double epilogue = outputs * c.tile_us_per_output;
  const double busy = std::ceil(tiles_per_sm) *
                      (k_blocks * (rows * c.block_us_per_row + outputs * c.block_us_per_output) +
                       rows * c.tile_us_per_row + epilogue);
  const double chain =
      larger(waves, 1.0) *
      (k_blocks * (c.block_latency_us + instance.tile_m * c.block_latency_us_per_token) +
       c.tile_latency_us + epilogue);
  const double memory = memory_us(layer, p, instance, column_tiles, device);

  const double all = soft_maximum(soft_maximum(busy, chain), memory);
  const double split_wave = c.split_wave_us + settings.splits * c.split_wave_us_per_part;
  return all + c.crowding_share * memory * ctas_per_sm * std::log2(larger(k_blocks, 1)) +
         (settings.splits > 1) * std::ceil(waves) * split_wave;
}

}  // namespace

double Family::layer_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                        const Settings& settings, const Device& device) const {
  const LayerCosts& c = layer_costs(p.b.format);
  if (p.b.record().decodes)
    return c.gemm_us + decoding_gemm_us(layer, p, instance, settings, device);
  const int ctas_per_sm = variant_of(instance).ctas_per_sm;
  const Column column =
      mean_column(p, instance, ceil_div(ceil_div(p.k, kBlockK), settings.splits), layer.tokens);
  const int cluster = instance.cluster_m * instance.cluster_n * settings.splits;
  const double columns =
      1.0 * p.batch * ceil_div(p.n, instance.tile_n * instance.cluster_n) * cluster;
  const double one_tile = column.us / column.tiles;
  const double busy = larger(columns * column.us / settings.sm_count, one_tile);

  const double memory = memory_us(layer, p, instance, column.tiles, device);

  // Neither limit hides the other fully when they are close.
  const double both = std::cbrt(busy * busy * busy + memory * memory * memory);
  const double waves = std::ceil(columns * column.tiles / (settings.sm_count * ctas_per_sm));
  const double us =
      both * (instance.cluster_m * instance.cluster_n > 1 ? c.multicast_slowdown : 1) +
      c.idle_share_of_last_tile * one_tile + c.gemm_us + (ctas_per_sm == 1) * c.late_start_us +
      (settings.splits > 1) * waves * c.split_wave_us;
  return instance.recommended_for_layers ? us : c.others_margin * us;
}

double Family::switching_us(const GemmInstance& first, const GemmInstance& second) const {
  const bool same = first.family == this && variant_of(first).kernel == variant_of(second).kernel;
  return same ? 0 : layer_costs(second.format).switch_us;
}

}  // namespace octile::tuned
