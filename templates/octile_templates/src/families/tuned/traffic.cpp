// How a launch uses L2 and overlaps with its neighbours. The thresholds were measured on an H100
// SXM.
#include <cmath>

#include "families/tuned/tuned.hpp"
#include "octile/common/cache_hints.hpp"

namespace octile::tuned {
namespace {

// With more output than this, an evict-first hint makes the weights stream 1 to 3% slower.
constexpr double kMostBytesBesideStream = 8e6;

// Lengths of a CTA's K loop, in blocks.
constexpr int kShortLoop = 12, kLoopForReadAhead = 32, kLongLoop = 48;

constexpr int kLongTile = 16, kLongSparseTile = 4;  // K blocks

// The prefetch of each row. A longer one takes bandwidth from the kernel that is still running.
constexpr int kPrefetchBytes = 512;
constexpr int kMostPrefetchRows = 1 << 16;

int loop_blocks(const Schedule& s) { return s.k_blocks / s.cluster_k; }

// Whether only one tile reads each weight.
bool streams_weights(const Problem& problem, const Schedule& s) {
  return problem.rows_per_matrix() <= s.tile_m * s.cluster_m;
}

// `along` tells whether the raster runs along this operand's rows.
L2Prefetch prefetch_of(const octile_operand& given, int rows, int tile_rows, bool along, int bytes,
                       const Schedule& s) {
  bytes = smaller<int>(bytes, data_bytes(given.dtype, s.k / s.cluster_k));
  if (s.layout != OCTILE_DENSE || s.run_tiles > 0 || bytes < L2Prefetch::kPieceBytes) return {};
  const int64_t tiles = along ? ceil_div<int64_t>(s.clusters, s.band.value)
                              : s.band.value * ceil_div<int64_t>(s.clusters, s.band_tiles.value);
  const unsigned first_rows = smaller<int64_t>(smaller(rows, kMostPrefetchRows), tiles * tile_rows);
  const unsigned shift = std::ilogb(bytes / L2Prefetch::kPieceBytes);
  return {static_cast<const char*>(given.data), given.row_stride, first_rows << shift, shift};
}

}  // namespace

// Reading ahead delays the first stages, which a short kernel doesn't make up for.
bool reads_ahead(const Problem& problem, const Schedule& s) {
  const bool is_short = s.layout == OCTILE_DENSE && loop_blocks(s) < kLoopForReadAhead &&
                        (streams_weights(problem, s) || s.whole_tiles <= s.clusters);
  return !is_short;
}

void shape_traffic(Params& p, const GemmLaunch& call) {
  const Problem& problem = call.problem;
  Schedule& s = p.schedule;
  const bool streams = streams_weights(problem, s);

  // Streamed weights would just push everything else out of L2.
  const double output = 1.0 * problem.matrices_with_rows() * problem.rows_per_matrix() * problem.n *
                        problem.output_bytes_per_element();
  p.a.cache_hint = kEvictNormal;
  p.b.cache_hint = streams && output <= kMostBytesBesideStream ? kEvictFirst : kEvictNormal;
  // Evict the output first, to keep the operand that all runs read in L2.
  p.out.cache_hint = s.run_tiles > 0 ? kEvictFirst : kEvictNormal;

  int b_bytes = kPrefetchBytes;
  if (loop_blocks(s) < kShortLoop) b_bytes /= 2;
  if (loop_blocks(s) >= kLongLoop && streams) b_bytes *= 2;
  p.a.prefetch =
      prefetch_of(call.args.a, problem.m, s.tile_m * s.cluster_m, s.along_m, kPrefetchBytes, s);
  p.b.prefetch =
      prefetch_of(call.args.b, problem.n, s.tile_n * s.cluster_n, !s.along_m, b_bytes, s);

  // A long tile hides the drawing of the next one behind its last stages. A tile with few rows
  // waits for memory, so its K blocks take longer than its products.
  const bool is_sparse = problem.rows_per_matrix() <= s.tile_m / 2;
  s.draws_late = s.tile_counter && s.k_blocks >= (is_sparse ? kLongSparseTile : kLongTile);

  // CTAs that start one by one, as SMs come free, land on the card in no order, and those that load
  // the same tiles no longer share a GPC. In one long, full wave without multicast, that costs an
  // equal launch behind this one more than its early start gains.
  const bool alone = variant_of(call.instance).ctas_per_sm == 1 && cluster_size(s) == 1;
  const bool one_full_wave = s.whole_tiles == s.clusters && s.streamed_tiles == 0 &&
                             10 * s.clusters >= 9 * call.settings.sm_count;
  p.releases_late = s.layout == OCTILE_DENSE && alone && one_full_wave && s.k_blocks >= kLongLoop &&
                    smaller(s.tiles_m, s.tiles_n) > 1;
}

}  // namespace octile::tuned
