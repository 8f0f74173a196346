#include "dispatch/legality.hpp"

#include "octile/gemm/gemv/params.hpp"
#include "octile/gemm/tuned/params.hpp"

namespace octile {
namespace {

// Grids and tile counts must fit 32 bits, with room for a cluster's CTAs.
constexpr int64_t kMaxTiles = int64_t{1} << 27;
constexpr int kLongestGemvK = 1 << 30;  // its warps count columns past the end

// A single row has one scale under either granularity, and a channel's scale needs neither.
unsigned matching_granularities(const Problem& p, bool has_channel_epilogue) {
  const auto side = [](int rows, int block_rows, unsigned per_row, unsigned per_block) {
    return rows <= 1 ? per_row | per_block : block_rows == 1 ? per_row : per_block;
  };
  return side(p.m, p.a_block_rows, k1x1 | k1x128, k128x1 | k128x128) &
         side(p.b.per_channel && has_channel_epilogue ? 1 : p.n, p.b.block_rows, k1x1 | k128x1,
              k1x128 | k128x128);
}

const char* collective_obstacle(const Problem& p) {
  if (p.layout != OCTILE_DENSE) return "it runs only dense problems";
  if (p.has_bias) return "it adds no bias";
  if (p.out_dtype != OCTILE_BFLOAT16) return "it writes only bfloat16";
  if (!p.out_aligned) return "it needs rows of the output that start and end on 16 bytes";
  if (p.k == 0) return "it needs K above 0";
  return nullptr;
}

const char* gemv_obstacle(const Request& request, const GemmInstance& instance) {
  const Problem& p = request.problem;
  if (p.layout != OCTILE_DENSE || p.batch > 1) return "it runs only dense problems of one matrix";
  if (p.m > instance.tile_m) return "it takes no more rows than its tile has";
  if (request.batch_invariant)
    return "it adds in another order than the tuned instances, so it can't be batch_invariant";
  if ((request.schedule || request.splits) && !request.kernel)
    return "its warps share K, whatever the schedule and the splits";
  if (p.limits_sms) return "it has a CTA for each tile, so it can't keep to sm_limit";
  return p.k == 0 || p.k > kLongestGemvK ? "it needs K above 0, and at most 2^30" : nullptr;
}

const char* policy_obstacle(const Problem& p, const tuned::Variant* variant) {
  const bool gated = variant && variant->gated, gathers = variant && variant->gathers;
  if (gated != bool(p.gated) || gathers != bool(p.gathers)) {
    return gated || gathers ? "it runs only as an expert layer's first GEMM"
                            : "it neither gates nor gathers";
  }
  return gated && p.n % (2 * tuned::kGatedGranule)
             ? "it needs an inner size that is a multiple of 64"
             : nullptr;
}

}  // namespace

Format format_of_b(const GemmInstance& instance) {
  return instance.tuned ? instance.tuned->format : instance.gemv ? instance.gemv->format : kFp8;
}

const char* instance_obstacle(const Request& request, const GemmInstance& instance) {
  const Problem& p = request.problem;
  if (most_tiles(p, instance.tile_m, instance.tile_n) > kMaxTiles) {
    return "the problem has too many of its tiles";
  }
  if (format_of_b(instance) != p.b.format) return "it was built for another format of b";
  if (const char* obstacle = policy_obstacle(p, instance.tuned)) return obstacle;
  if (instance.a_dtype != p.a_dtype) return "it was built for the other FP8 type of a";
  if (!(instance.granularities & matching_granularities(p, instance.tuned))) {
    return "it was built for other scale granularities";
  }
  if (instance.cluster_m * instance.cluster_n > request.max_cluster) {
    return "its cluster is larger than this green context or MIG slice can run";
  }
  if (instance.cluster_m * instance.cluster_n > request.sm_count) {
    return "its cluster is larger than sm_limit";
  }
  if (instance.gemv) return gemv_obstacle(request, instance);
  return instance.collective ? collective_obstacle(p) : nullptr;
}

const char* settings_obstacle(const Request& request, const GemmInstance& instance,
                              const Settings& settings) {
  if (settings.schedule != OCTILE_DATA_PARALLEL && request.problem.layout == OCTILE_K_GROUPED) {
    return "K-grouped problems run only under data_parallel";
  }
  if (settings.schedule == OCTILE_STREAM_K && request.problem.layout != OCTILE_DENSE) {
    return "grouped problems run only under data_parallel and split_k";
  }
  if (instance.tuned && settings.schedule == OCTILE_SPLIT_K) {
    if (settings.splits > tuned::kMaxSplits) {
      return "split_k takes at most 8 splits, the size of a cluster, though stream_k takes more";
    }
    if (settings.splits > request.max_cluster) {
      return "its splits form a larger cluster than this green context or MIG slice can run";
    }
    if (settings.splits > request.sm_count) return "there are more splits than sm_limit allows";
  }
  if (request.avoids_workspace && settings.schedule == OCTILE_STREAM_K && !request.schedule) {
    return "stream_k needs a workspace";
  }
  return instance.schedules & 1u << settings.schedule ? nullptr : "it lacks that schedule";
}

}  // namespace octile
