// Whether an instance can run a problem.
#include "dispatch/request.hpp"

namespace octile {
namespace {

// Grids and tile counts must fit 32 bits, with room for a cluster's CTAs.
constexpr int64_t kMaxTiles = int64_t{1} << 27;

// A single row has one scale under either granularity, and a channel's scale needs neither.
unsigned matching_granularities(const Problem& p, bool scales_channels) {
  const auto side = [](int rows, int block_rows, unsigned per_row, unsigned per_block) {
    return rows <= 1 ? per_row | per_block : block_rows == 1 ? per_row : per_block;
  };
  return side(p.m, p.a_block_rows, k1x1 | k1x128, k128x1 | k128x128) &
         side(p.b.per_channel && scales_channels ? 1 : p.n, p.b.block_rows, k1x1 | k128x1,
              k1x128 | k128x128);
}

const char* policy_reason(const Problem& p, const GemmInstance& instance) {
  if (instance.epilogue != p.epilogue || instance.gathers != bool(p.gathers)) {
    return instance.epilogue != kPlainEpilogue || instance.gathers
               ? "it runs only as an expert layer's first GEMM"
               : "it lacks the epilogue or the loader that the call needs";
  }
  const EpilogueRecord& epilogue = kEpilogues[p.epilogue];
  return p.n % (epilogue.parts * epilogue.part_multiple) ? epilogue.ragged_reason : nullptr;
}

}  // namespace

const char* cast_refusal(const Request& r) {
  if (r.avoids_workspace && !r.kernel && !r.batch_invariant) return "its cast needs a workspace";
  if (r.cast_input == OCTILE_ON) return nullptr;
  if (r.cast_input == OCTILE_OFF) return "it casts the input to FP8, but cast_input is off";
  if (r.problem.b.record().needs_packing)
    return "it rounds the input and the weights to FP8, for which cast_input must be on";
  const int many = r.problem.groups_rows() ? kCastFromExpertRows : kCastFromRows;
  const bool has_many_rows = r.problem.rows_per_matrix() >= many && !r.batch_invariant;
  return r.kernel || has_many_rows ? nullptr : "by default, only many rows are cast";
}

const char* casting_reason(const Request& r, const GemmInstance& instance) {
  if (instance.casts()) return cast_refusal(r);
  const bool always_casts = r.cast_input == OCTILE_ON && r.batch_invariant && !r.kernel;
  return always_casts ? "with cast_input, batch_invariant casts at every size" : nullptr;
}

const char* unsupported_reason(const Request& request, const GemmInstance& instance) {
  const Problem& p = request.problem;
  if (most_tiles(p, instance.tile_m, instance.tile_n) > kMaxTiles) {
    return "the problem has too many of its tiles";
  }
  if (p.is_uncast() && instance.format == kDefaultFormat && request.kernel) {
    if (const char* reason = cast_refusal(request)) return reason;
  }
  if (instance.format != p.b.format) return "it was built for another format of b";
  if (instance.takes_uncast != p.is_uncast()) {
    return instance.takes_uncast ? kNeedsUncast : kNeedsCast;
  }
  if (instance.takes_uncast) {
    if (const char* reason = casting_reason(request, instance)) return reason;
  } else {
    if (const char* reason = policy_reason(p, instance)) return reason;
    if (instance.a_dtype != p.a_dtype) return "it was built for the other FP8 type of a";
  }
  if (!(instance.granularities &
        matching_granularities(p, instance.family->traits().scales_channels))) {
    return "it was built for other scale granularities";
  }
  if (instance.cluster_m * instance.cluster_n > request.max_cluster) {
    return "its cluster is larger than this green context or MIG slice can run";
  }
  if (instance.cluster_m * instance.cluster_n > request.sm_count) {
    return "its cluster is larger than sm_limit";
  }
  return instance.family->unsupported_reason(request, instance);
}

const char* unsupported_reason(const Request& request, const GemmInstance& instance,
                               const Settings& settings) {
  if (settings.schedule != OCTILE_DATA_PARALLEL && request.problem.layout == OCTILE_K_GROUPED) {
    return "K-grouped problems run only under data_parallel";
  }
  if (settings.schedule == OCTILE_STREAM_K && request.problem.layout != OCTILE_DENSE) {
    return "grouped problems run only under data_parallel and split_k";
  }
  if (const char* reason =
          instance.family->unsupported_settings_reason(request, instance, settings)) {
    return reason;
  }
  if (request.avoids_workspace && settings.schedule == OCTILE_STREAM_K && !request.schedule) {
    return "stream_k needs a workspace";
  }
  return instance.schedules & 1u << settings.schedule ? nullptr : "it lacks that schedule";
}

}  // namespace octile
