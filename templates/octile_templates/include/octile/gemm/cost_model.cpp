#include "octile/gemm/cost_model.hpp"

#include "octile/tuned/launch.hpp"

namespace octile {

double estimate_us(const Problem& p, const GemmInstance& instance, const Settings& settings) {
  if (p.is_empty()) return 0;
  const tuned::Schedule s = tuned::make_schedule(p, instance, settings);
  const int ctas = s.cluster_m * s.cluster_n * s.cluster_k;
  const double tiles =
      1.0 * p.batch * ceil_div(p.rows_per_matrix(), s.tile_m * s.cluster_m) * s.tiles_n * ctas;
  const double block = larger(s.tile_m * s.tile_n / 32.0, 2.5 * (s.tile_m + s.tile_n)) + 100;
  const double blocks = ceil_div(ceil_div(p.depth_per_matrix(), 128), s.cluster_k);
  const double waves = ceil_div(static_cast<int64_t>(tiles), settings.sm_count);
  return 2 + waves * (blocks * block + 1000 * s.cluster_k) / 1700 + (s.streamed_tiles ? 1 : 0);
}

}  // namespace octile
