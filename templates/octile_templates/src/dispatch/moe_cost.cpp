// The constants were fitted to 3,000 plans of 144 layers on an H100 SXM, timed as in a model.
#include "dispatch/moe_cost.hpp"

#include <cmath>
#include <iterator>

#include "host/tensor_map.hpp"
#include "octile/gemm/tuned/params.hpp"

namespace octile {
namespace {

constexpr double kStreamedShare = 0.948;  // of the memory's peak rate
constexpr double kScatterSlowdown = 1.36;
constexpr double kGemmUs = 5.5, kSplitWaveUs = 0.9, kSwitchUs = 2.1;
constexpr double kLateStartUs = 1;  // of a CTA that needs a whole SM, behind the kernel before it
constexpr double kDirectUs = 6, kDirectSlowdown = 1.07, kDirectUsPerActivation = 2e-4;

// Of one SM.
constexpr double kProductsPerUs = 7.8e6, kLoadedBytesPerUs = 91e3, kShortestBlockUs = 0.094;
constexpr double kPlainOutputsPerUs = 16.5e3, kGatedOutputsPerUs = 6.8e3;
constexpr double kGatherSlowdown = 1.04;
constexpr double kMulticastSlowdown = 1.015;  // clusters take their tiles in a fixed order

// Memory slows as an SM streams more rows of weights at once, and as tiles read them again.
constexpr double kSlowdownPerStreamedRow = 0.025 / 128, kRereadSlowdown = 0.27;
constexpr double kIdleShareOfLastTile = 0.26;

// Rows per expert are taken as log-normal: a router's skew, and chance on top of it.
constexpr double kSkew = 0.3;
constexpr double kNormalQuantiles[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};

// Instances that unpack MX weights, fitted to 560 plans of 21 MXFP4 layers.
namespace mx {
// What an SM's CTAs share: for each row of weights, and for each output.
constexpr double kBlockUsPerRow = 8.06e-4, kBlockUsPerOutput = 1.59e-5;
constexpr double kTileUsPerRow = 4.7e-3, kTileUsPerOutput = 6.6e-5;
// What each CTA waits for, even with the SM to itself.
constexpr double kBlockLatencyUs = 0.252, kBlockLatencyUsPerToken = 5.73e-4, kTileLatencyUs = 0.52;
constexpr double kRereadSlowdown = 0.147, kSlowdownPerStreamedRow = 0.035 / 128;
constexpr double kCrowdingShare = 0.0109;  // of the memory's time, for each CTA and doubling of K
constexpr double kSplitWaveUs = 1.29, kSplitWaveUsPerPart = 0.13, kSwitchUs = 3.56;
// These two decide between the GEMMs and the direct instance, from 16 layers of up to 8 tokens.
constexpr double kFixedUs = 7.5, kDirectSlowdown = 1.77;
}  // namespace mx

// Not fitted. Instances that aren't recommended serve only where none of those can.
constexpr double kColumnScaleSlowdown = 1.3, kOthersMargin = 1.2;

double tile_us(const GemmInstance& instance, int rows, int k_blocks) {
  const tuned::Variant& variant = *instance.tuned;
  const double outputs = (variant.swapped ? instance.tile_m : round_up(rows, 64)) * instance.tile_n;
  const bool scales_columns = !variant.swapped && instance.granularities & k1x1;
  const double multiply = outputs * tuned::kBlockK / kProductsPerUs *
                          (variant.gathers ? kGatherSlowdown : 1) *
                          (scales_columns ? kColumnScaleSlowdown : 1);
  const double loaded_rows = 1.0 * rows / instance.cluster_n + instance.tile_n / instance.cluster_m;
  const double load = loaded_rows * tuned::kBlockK / kLoadedBytesPerUs;
  return k_blocks * larger(larger(multiply, load), kShortestBlockUs) +
         outputs / (variant.gated ? kGatedOutputsPerUs : kPlainOutputsPerUs);
}

// One column of an expert's tiles, in the mean.
struct Column {
  double tiles = 0, us = 0;
};

Column mean_column(const Problem& p, const GemmInstance& instance, int k_blocks, int most_rows) {
  const double mean = 1.0 * p.m / p.batch;
  const double spread = std::sqrt(kSkew * kSkew + 0.5 * (1 - 1 / mean) / mean);
  const int height = instance.tile_m * instance.cluster_m;
  Column column;
  for (const double quantile : kNormalQuantiles) {
    const int rows =
        clamp<double>(std::round(mean * std::exp(spread * (quantile - spread / 2))), 1, most_rows);
    const int whole = (rows - 1) / height, last = smaller(rows - whole * height, instance.tile_m);
    column.tiles += (whole + 1.0) / std::size(kNormalQuantiles);
    column.us +=
        (whole * tile_us(instance, instance.tile_m, k_blocks) + tile_us(instance, last, k_blocks)) /
        std::size(kNormalQuantiles);
  }
  return column;
}

double streaming_us(double bytes, const Device& device) {
  return bytes / (kStreamedShare * device.memory_bytes_per_us);
}

double input_and_output_bytes(const MoeProblem& layer, const Problem& p) {
  return 1.0 * (p.gathers ? layer.tokens : p.m) * p.k + (p.gated ? 0.5 : 2) * p.m * p.n;
}

// Unpacking is a long chain of instructions, so it matters how many CTAs hide each other's waits.
double unpacking_gemm_us(const MoeProblem& layer, const Problem& p, const GemmInstance& instance,
                         const Settings& settings, const Device& device) {
  const int ctas_per_sm = instance.tuned->ctas_per_sm, rows = instance.tile_n;
  const int k_blocks = ceil_div(ceil_div(p.k, tuned::kBlockK), settings.splits);
  const double column_tiles = mean_column(p, instance, k_blocks, layer.tokens).tiles;
  const double tiles_per_sm =
      column_tiles * p.batch * ceil_div(p.n, rows) * settings.splits / settings.sm_count;
  const double waves = tiles_per_sm / ctas_per_sm, outputs = instance.tile_m * rows;

  const double epilogue = outputs * mx::kTileUsPerOutput;
  const double busy = std::ceil(tiles_per_sm) *
                      (k_blocks * (rows * mx::kBlockUsPerRow + outputs * mx::kBlockUsPerOutput) +
                       rows * mx::kTileUsPerRow + epilogue);
  const double chain =
      larger(waves, 1.0) *
      (k_blocks * (mx::kBlockLatencyUs + instance.tile_m * mx::kBlockLatencyUsPerToken) +
       mx::kTileLatencyUs + epilogue);
  const double weights = bytes_per_weight(p.b.format) * p.batch * p.n * p.k *
                         (1 + mx::kRereadSlowdown * (1 - 1 / column_tiles));
  const double memory = streaming_us(weights + input_and_output_bytes(layer, p), device) *
                        (1 + mx::kSlowdownPerStreamedRow * rows * ctas_per_sm);

  const double all = std::pow(std::pow(busy, 4) + std::pow(chain, 4) + std::pow(memory, 4), 0.25);
  const double split_wave = mx::kSplitWaveUs + settings.splits * mx::kSplitWaveUsPerPart;
  return all + mx::kCrowdingShare * memory * ctas_per_sm * std::log2(larger(k_blocks, 1)) +
         (settings.splits > 1) * std::ceil(waves) * split_wave;
}

}  // namespace

double estimate_steps_us(const MoeProblem& p, const MoeSteps& steps, const Device& device) {
  const double rows = p.expected_rows(), token_elements = 1.0 * p.tokens * p.hidden;
  if (steps.direct) {
    const auto weights_us = [&](const WeightForm& form, int matrices) {
      const double bytes = bytes_per_weight(form.format) * rows * matrices * p.inner * p.hidden;
      return (form.format == kFp8 ? kDirectSlowdown : mx::kDirectSlowdown) *
             streaming_us(bytes, device);
    };
    return kDirectUs + weights_us(p.gate_up, 2) + weights_us(p.down, 1) +
           kDirectUsPerActivation * p.choices() * p.inner;
  }
  const double cast = steps.gathers ? token_elements : kScatterSlowdown * rows * p.hidden;
  const double permute =
      steps.gathers && p.is_cast() ? 0 : token_elements * element_bytes(p.x_dtype) + cast;
  const double activate = steps.gated ? 0 : 5 * rows * p.inner;
  const double combine = 2 * (rows * p.hidden + token_elements);
  return streaming_us(permute + activate + combine, device);
}

double estimate_layer_gemm_us(const MoeProblem& layer, const Problem& p,
                              const GemmInstance& instance, const Settings& settings,
                              const Device& device) {
  if (instance.tuned->format != kFp8)
    return mx::kFixedUs + unpacking_gemm_us(layer, p, instance, settings, device);
  const int ctas_per_sm = instance.tuned->ctas_per_sm;
  const Column column = mean_column(
      p, instance, ceil_div(ceil_div(p.k, tuned::kBlockK), settings.splits), layer.tokens);
  const int cluster = instance.cluster_m * instance.cluster_n * settings.splits;
  const double columns =
      1.0 * p.batch * ceil_div(p.n, instance.tile_n * instance.cluster_n) * cluster;
  const double one_tile = column.us / column.tiles;
  const double busy = larger(columns * column.us / settings.sm_count, one_tile);

  const double weights = bytes_per_weight(p.b.format) * p.batch * p.n * p.k *
                         (1 + kRereadSlowdown * (1 - 1 / column.tiles));
  const double memory = streaming_us(weights + input_and_output_bytes(layer, p), device) *
                        (1 + kSlowdownPerStreamedRow * instance.tile_n * ctas_per_sm);

  // Neither limit hides the other fully when they are close.
  const double both = std::cbrt(busy * busy * busy + memory * memory * memory);
  const double waves = std::ceil(columns * column.tiles / (settings.sm_count * ctas_per_sm));
  const double us = both * (instance.cluster_m * instance.cluster_n > 1 ? kMulticastSlowdown : 1) +
                    kIdleShareOfLastTile * one_tile + kGemmUs + (ctas_per_sm == 1) * kLateStartUs +
                    (settings.splits > 1) * waves * kSplitWaveUs;
  return instance.recommended_for_layers ? us : kOthersMargin * us;
}

double switching_us(const GemmInstance& first, const GemmInstance& second) {
  if (first.tuned->kernel == second.tuned->kernel) return 0;
  return second.tuned->format == kFp8 ? kSwitchUs : mx::kSwitchUs;
}

}  // namespace octile
