// Describes a tuned launch's operands and output to its kernel.
#include <numeric>

#include "families/tuned/tuned.hpp"
#include "host/tensor_map.hpp"
#include "launch/convert.hpp"
#include "octile/gemm/tuned/lean/params.hpp"
#include "problem/checks.hpp"

namespace octile::tuned {
namespace {

// `tile_rows` is where the tiles end, or 0 if they may end anywhere.
Operand describe(OperandMaps& maps, const octile_operand& given, int rows, int k, int matrices,
                 int tile_rows, int box_rows, bool reads_ahead) {
  Operand operand = {};
  operand.batched = matrices > 1 && given.batch_stride != 0;
  const bool has_whole_tile = rows >= larger(tile_rows, box_rows);
  operand.box_rows = Divisor::of(has_whole_tile ? box_rows : rows);
  operand.edge_rows = has_whole_tile && tile_rows > 0 ? rows % tile_rows : 0;
  if (k == 0) return operand;
  const int count = operand.batched ? matrices : 1, box_bytes = data_bytes(given.dtype, kBlockK);
  const Matrices data = {
      given.data, 1, data_bytes(given.dtype, k), rows, count, given.row_stride, given.batch_stride};
  maps.whole = make_tensor_map(data, box_bytes, operand.box_rows.value, reads_ahead);
  if (operand.edge_rows)
    maps.edge = make_tensor_map(data, box_bytes, operand.edge_rows, reads_ahead);
  return operand;
}

Output describe(CUtensorMap& map, const octile_gemm_args& args, const Problem& problem,
                const Variant& variant) {
  Output out = {};
  out.data = args.out.data;
  out.row_stride = args.out.row_stride;
  out.batched = problem.out_matrices() > 1;
  out.batch_stride = out.batched ? args.out.batch_stride : 0;
  out.bias = args.bias;
  out.dtype = args.out.dtype;
  out.bias_dtype = args.bias_dtype;
  out.accumulate = args.out.accumulate;
  out.aligned = problem.out_aligned;
  out.clipped = !problem.groups_rows();
  if (out.aligned && !variant.swapped) {
    const int bytes = element_bytes(out.dtype);
    map = make_tensor_map({out.data, bytes, problem.n, problem.m, problem.out_matrices(),
                           out.row_stride, out.batch_stride},
                          variant.store_row_bytes / bytes, kStripRows, true);
  }
  return out;
}

// A group may end anywhere in a tile, so the tile is loaded in several boxes, skipping empty ones.
int a_box_rows(const Problem& problem, const Schedule& s) {
  const int share = s.tile_m / s.cluster_n;
  if (!problem.groups_rows() || share <= 48) return share;
  return std::gcd(share, problem.rows_per_matrix() < 128 ? 32 : 64);
}

// Where the rows of b form several parts, each box lies within one of them.
int b_box_rows(const Problem& problem, const Schedule& s) {
  const int parts = kEpilogues[problem.epilogue].parts;
  return parts > 1 ? std::gcd(problem.n / parts, s.tile_n / parts) : s.tile_n / s.cluster_m;
}

bool lie_in_pairs(const Scales& scales) {
  return scales.as_words && scales.row_stride == sizeof(float) && scales.batch_stride % 8 == 0 &&
         is_aligned(scales.data, 8);
}

}  // namespace

void Family::launch(const GemmLaunch& call) const {
  const auto& [args, problem, instance, settings, fusion, routing] = call;
  const Variant& variant = variant_of(instance);
  const EpilogueRecord& epilogue = kEpilogues[instance.epilogue];
  Params p = {};
  Maps maps = {};
  Schedule& s = p.schedule = make_schedule(problem, instance, settings);
  s.groups = args.groups;
  if (routing) {
    s.group_ids = routing->group_experts;
    s.segments = routing->groups;
    s.routing_is_ready = routing->is_ready;
    if (cluster_size(s) == 1) s.tile_counter = routing->tile_counter;
  }
  const bool ahead = reads_ahead(problem, s);
  // With a depth of 0 it makes no tensor map.
  p.a = describe(maps.a, args.a, problem.m, instance.gathers ? 0 : problem.k, problem.a_matrices(),
                 problem.groups_rows() ? 0 : s.tile_m, a_box_rows(problem, s), ahead);
  p.b = describe(maps.b, args.b, problem.n, problem.k, problem.b_matrices(),
                 epilogue.parts > 1 ? 0 : s.tile_n, b_box_rows(problem, s), ahead);
  // K groups share one matrix of data, but a folded operand has scales for each group.
  const int a_scale_matrices = problem.stacks_groups() ? 1 : problem.batch;
  p.a.scales = describe_scales(args.a, args.a_format, problem.m, problem.k, a_scale_matrices);
  p.b.scales = describe_scales(args.b, args.b_format, problem.n, problem.k, problem.batch);
  p.b.constant = args.options.constant_b;
  if (!epilogue.activates) p.out = describe(maps.out, args, problem, variant);
  // An epilogue that activates stores the product too, unless this is null.
  p.out.data = args.out.data;
  p.out.scales_channels = problem.b.per_channel;
  p.out.packed = p.out.aligned && p.out.dtype != OCTILE_FLOAT32 && !p.out.accumulate &&
                 !p.out.bias && s.cluster_k == 1 &&
                 (!p.out.scales_channels || lie_in_pairs(p.b.scales));
  p.n = problem.n;
  shape_traffic(p, call);

  const int cluster = cluster_size(s);
  const bool dependent = args.options.pdl != OCTILE_OFF;
  if (s.streamed_tiles > 0) {
    const int64_t slots = int64_t{partial_tiles(s)} * cluster;
    p.stream_k.sums = static_cast<float*>(args.workspace);
    p.stream_k.flags = reinterpret_cast<uint32_t*>(p.stream_k.sums + slots * s.tile_m * s.tile_n);
    launch_clear(p.stream_k.flags, slots * variant.math_warps, dependent, args.stream);
  }

  Memory memory = s.cluster_k > 1 ? variant.split : variant.whole;
  if (s.stationary_stages > 0) memory.stages = s.stationary_stages;
  const SharedLayout layout = shared_layout(memory, variant.scale_bytes, variant.stage_bytes);
  p.stages = memory.stages;
  p.tiles_offset = layout.tiles_offset;
  p.staging_offset = layout.staging_offset;
  p.staging_slots =
      memory.staging_bytes / (variant.math_warps * kStripRows * variant.store_row_bytes);

  const bool lean = variant.lean_kernel && is_lean(p, variant.swapped);
  launch_kernel(
      lean ? variant.lean_kernel : variant.kernel,
      {dim3(s.clusters * cluster), variant.threads, layout.bytes, cluster, dependent, args.stream},
      p, maps, fusion);
}

}  // namespace octile::tuned
