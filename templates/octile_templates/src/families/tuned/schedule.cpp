// A tuned launch's tiles, their order and their split along K.
#include "families/tuned/tuned.hpp"

namespace octile::tuned {
namespace {

// A band of this many rows or columns keeps the tiles in flight about square, which shares the most
// through L2. It runs along the longer side, so that the larger operand is read the fewest times.
constexpr int kBandElements = 2048;

// An empty card fills GPC by GPC, and loads of the same tile from one GPC merge on their way to L2.
// So in a single wave without multicast, 16 tiles in a row should be about square.
constexpr int kOneWaveBand = 5;

// A run is a sequence of tiles in which a cluster keeps one operand stationary in shared memory. It
// starts with a burst of loads that no two clusters share, which only a long run makes up for.
constexpr int kShortestRun = 9;
constexpr int kSectorElements = 16;

// Writing a partial sum takes about as long as this many K blocks. If K is too short to make up for
// it, stream-K is still done as asked, unless a helper would have more than a few parts.
constexpr int kHandOverBlocks = 5, kFewTurns = 2;

// A lean kernel has no stationary operand. With up to this many tiles a CTA, it is still faster.
constexpr int kLeanTiles = 3;

constexpr int kGroupedWaves = 4;

// Whether a tile's K fits the ring of stages, and CTAs have further tiles that could reuse it.
bool can_be_stationary(const Schedule& s, const Variant& variant) {
  return s.layout == OCTILE_DENSE && s.cluster_k == 1 && s.streamed_tiles == 0 && s.k_blocks > 0 &&
         s.k_blocks <= variant.whole.stages &&
         s.whole_tiles > int64_t{s.clusters} * (variant.lean_kernel ? kLeanTiles : 1);
}

void choose_raster(Schedule& s, const Problem& problem, const Settings& settings, bool stationary) {
  const bool chosen = settings.raster != OCTILE_RASTER_HEURISTIC;
  s.along_m = chosen ? settings.raster == OCTILE_ALONG_M : problem.rows_per_matrix() > problem.n;
  // In runs along the shorter side, the larger operand is loaded once and the other comes from L2.
  const int run = smaller(s.along_m ? s.tiles_n : s.tiles_m, s.whole_tiles / larger(s.clusters, 1));
  // Neighbouring tiles are then stored far apart in time, so they must not share a sector.
  const bool prefers_runs = stationary && problem.n % kSectorElements == 0 && !chosen &&
                            !settings.swizzle && run >= kShortestRun;
  s.along_m ^= prefers_runs;
  const int breadth = s.along_m ? s.tiles_n : s.tiles_m;
  const int tile = s.along_m ? s.tile_n * s.cluster_n : s.tile_m * s.cluster_m;
  const bool one_wave =
      s.layout == OCTILE_DENSE && s.whole_tiles <= s.clusters && cluster_size(s) == 1;
  const int widest = prefers_runs ? 1 : one_wave ? kOneWaveBand : ceil_div(kBandElements, tile);
  const bool known = s.along_m || !problem.groups_rows();
  const int even = known ? ceil_div(breadth, ceil_div(breadth, widest)) : widest;
  const int band = smaller(settings.swizzle ? settings.swizzle : even, breadth);
  s.band = Divisor::of(band);
  if (problem.layout != OCTILE_DENSE) return;
  s.matrix_tiles = Divisor::of(s.tiles_m * s.tiles_n);
  s.band_tiles = Divisor::of(band * (s.along_m ? s.tiles_m : s.tiles_n));
  s.last_band = Divisor::of(breadth % band);
}

// A cluster's tiles lie in one line if it takes them in runs along a band of one tile, or if each
// turn covers whole rows of the only band.
void make_stationary(Schedule& s, const Variant& variant) {
  const bool one_band = s.band_tiles.value == s.matrix_tiles.value;
  if (s.band.value == 1 && !one_band) {
    s.run_tiles = s.whole_tiles / s.clusters;
    s.longer_runs = s.whole_tiles % s.clusters;
  } else if (!one_band || s.clusters % s.band.value != 0) {
    return;
  }
  s.stationary_stages = variant.whole.stages / s.k_blocks * s.k_blocks;
}

// Stream-K: clusters that the last wave leaves idle help with its tiles, up to `splits` to a tile.
// Owners all start at the first K block, so they still share their loads through L2.
void stream_last_wave(Schedule& s, int capacity, int splits) {
  const int tiles = s.whole_tiles % capacity, idle = capacity - tiles;
  const int most_parts = smaller(splits, s.k_blocks) - 1;
  if (tiles == 0 || most_parts < 1) return;
  const int parts = clamp(idle / tiles, 1, most_parts), turns = ceil_div(tiles, idle);
  // Helpers end first, so that their sums have arrived when the owners need them.
  const int part_blocks = (s.k_blocks - turns * kHandOverBlocks) / (turns + parts);
  if (part_blocks < 1 && turns > kFewTurns) return;
  s.whole_tiles -= tiles;
  s.streamed_tiles = tiles;
  s.helpers = ceil_div(tiles * parts, turns);
  s.parts = Divisor::of(parts);
  s.part_blocks = larger(part_blocks, 1);
  s.clusters = larger(s.clusters, s.helpers + tiles);
}

}  // namespace

Schedule make_schedule(const Problem& problem, const GemmInstance& instance,
                       const Settings& settings) {
  Schedule s = {};
  s.layout = problem.layout;
  s.m = problem.m;
  s.k = problem.k;
  s.k_blocks = ceil_div(problem.k, kBlockK);
  s.batch = problem.batch;
  s.tile_m = instance.tile_m;
  s.tile_n = instance.tile_n;
  s.cluster_m = instance.cluster_m;
  s.cluster_n = instance.cluster_n;
  s.cluster_k = settings.schedule == OCTILE_SPLIT_K ? settings.splits : 1;
  s.splits = Divisor::of(s.cluster_k);
  s.tiles_m = ceil_div(s.m, s.tile_m * s.cluster_m);
  s.tiles_n = ceil_div(problem.n, s.tile_n * s.cluster_n);
  s.alignment = problem.alignment;
  s.segments = s.layout == OCTILE_INDICES ? ceil_div(s.m, s.alignment) : s.batch;

  const int tiles = most_tiles(problem, s.tile_m * s.cluster_m, s.tile_n * s.cluster_n);
  // Under a limit every CTA counts as an SM, because the card spreads them before it stacks them.
  const int ctas = settings.sm_count * (problem.limits_sms ? 1 : variant_of(instance).ctas_per_sm);
  const int capacity = ctas / cluster_size(s);
  // Large clusters fit the card unevenly, so the hardware deals them out better than a fixed grid.
  // A grouped problem's `tiles` is only a bound, and each cluster reads the routing, so it gets
  // fewer.
  const int dealt = s.layout == OCTILE_DENSE ? tiles : smaller(tiles, kGroupedWaves * capacity);
  s.clusters = s.cluster_k > 1 && !problem.limits_sms ? dealt : smaller(tiles, capacity);
  s.whole_tiles = tiles;
  if (settings.schedule == OCTILE_STREAM_K) stream_last_wave(s, capacity, settings.splits);
  const bool stationary = can_be_stationary(s, variant_of(instance));
  choose_raster(s, problem, settings, stationary);
  if (stationary) make_stationary(s, variant_of(instance));
  return s;
}

}  // namespace octile::tuned
