// Describes a mixed launch to its kernel, and casts its tokens first if the instance does that.
#include <numeric>

#include "families/mixed/mixed.hpp"
#include "host/tensor_map.hpp"
#include "launch/packed_weight.hpp"
#include "octile/common/cache_hints.hpp"

namespace octile::mixed {
namespace {

// With a band of this many tokens, the tiles in flight share the most through L2.
constexpr int kBandTokens = 1024;

// The rows that the kernel multiplies or gathers from.
struct Tokens {
  Matrices rows;
  const float* scales = nullptr;
};

int64_t cast_row_bytes(int k) { return round_up<int64_t>(k, formats::kChunk); }

Tokens cast_tokens(const GemmLaunch& call, Matrices x) {
  const bool gathers = gathers_in_cast(call.problem, call.instance);
  if (gathers) x.rows = call.problem.m;
  const int64_t row_bytes = cast_row_bytes(x.columns);
  CastParams p = {};
  p.x = static_cast<const char*>(x.data);
  p.x_row_stride = x.row_stride * x.element_bytes;
  p.x_dtype = call.problem.a_dtype;
  p.k = x.columns, p.rows = x.rows;
  p.row_threads = cast_row_threads(p.k);
  if (gathers) p.row_tokens = call.fusion.gather.row_tokens;
  if (call.routing && gathers == bool(call.problem.gathers))
    p.count = call.args.groups + call.routing->groups - 1;
  p.data = static_cast<char*>(call.args.workspace);
  p.scales = reinterpret_cast<float*>(p.data + x.rows * row_bytes);
  launch_kernel(variant_of(call.instance).cast_kernel,
                {dim3(ceil_div(x.rows, kCastThreads / p.row_threads)), kCastThreads, 0, 1,
                 call.args.options.pdl != OCTILE_OFF, call.args.stream},
                p);
  return {{p.data, 1, row_bytes, x.rows, 1, row_bytes, 0}, p.scales};
}

// A tile that may end early is loaded in several boxes, of which the empty ones are skipped.
int token_box(const Problem& p, int tile_tokens) {
  if (!p.groups_rows())
    return p.m < tile_tokens ? p.m : p.m % tile_tokens ? std::gcd(tile_tokens, 64) : tile_tokens;
  const int rows = p.rows_per_matrix();
  return smaller(p.m, std::gcd(tile_tokens, rows <= 8 ? 8 : rows < 128 ? 32 : 64));
}

// The divisor of the number of token tiles that is nearest to the wanted band.
int band_tiles(int token_tiles, int wanted) {
  int best = 1;
  for (int band = 2; band <= smaller(token_tiles, 4 * wanted); ++band) {
    if (token_tiles % band == 0 && 1.0 * band * best < 1.0 * wanted * wanted) best = band;
  }
  return best;
}

}  // namespace

int64_t Family::cast_bytes(const GemmInstance& instance, const Problem& p, int64_t rows) const {
  if (gathers_in_cast(p, instance)) rows = p.m;
  return instance.casts() ? round_up(rows * (cast_row_bytes(p.k) + sizeof(float)), 16) : 0;
}

void Family::launch(const GemmLaunch& call) const {
  const auto& [args, problem, instance, settings, fusion, routing] = call;
  const Variant& variant = variant_of(instance);
  Params p = {};
  p.weight = describe_packed(args.b, args.b_format, problem.n, problem.k);
  p.memory = memory_of(instance, problem.b);
  p.tokens = problem.m;
  p.tile_rows = instance.tile_n;
  p.warpgroups = warpgroups_of(instance);
  p.tile_tokens = Divisor::of(instance.tile_m);
  p.row_tiles = Divisor::of(ceil_div(problem.n, instance.tile_n));
  const int wanted = settings.swizzle ? settings.swizzle : ceil_div(kBandTokens, instance.tile_m);
  p.band_tiles =
      Divisor::of(routing ? 1 : band_tiles(ceil_div(problem.m, instance.tile_m), wanted));
  p.splits = Divisor::of(settings.splits);
  const bool activates = kEpilogues[problem.epilogue].activates;
  p.gated = activates && !fusion.gate.activation.ungated;
  p.out = args.out;
  p.out_aligned = problem.out_aligned && is_16_bit(args.out.dtype) && !args.out.accumulate;
  p.bias = activates ? fusion.gate.bias : Floats{args.bias, args.bias_dtype};
  if (activates) p.activation = fusion.gate.activation;
  // Weights that only one tile reads would just push everything else out of L2.
  p.weight_hint = problem.rows_per_matrix() <= instance.tile_m ? kEvictFirst : kEvictNormal;
  p.token_hint = kEvictNormal;
  // A cast releases this launch only after its own wait.
  p.reads_early = instance.casts() || (routing ? routing->is_ready : args.options.constant_b);
  if (routing) {
    p.groups = {args.groups, routing->group_experts, routing->groups, routing->tile_counter};
    p.row_weights = routing->row_weights;
  }
  p.is_plain = p.out_aligned && !activates && !p.row_weights;
  const int64_t row_bytes = data_bytes(args.b.dtype, round_up(problem.k, formats::kPackedBlock));
  p.weight_map = make_tensor_map(
      {args.b.data, 1, row_bytes, problem.n, problem.batch, args.b.row_stride, args.b.batch_stride},
      formats::kChunkBytes, instance.tile_n >> p.gated, false);

  const int x_rows = problem.gathers ? routing->tokens : problem.m;
  Tokens x = {{args.a.data, 2, problem.k, x_rows, 1, x_rows > 1 ? args.a.row_stride : 0, 0}};
  if (instance.casts()) x = cast_tokens(call, x.rows);
  p.token_scales = x.scales;
  if (problem.gathers && !gathers_in_cast(problem, instance)) {
    p.row_tokens = fusion.gather.row_tokens;
    p.x = static_cast<const char*>(x.rows.data);
    p.x_row_stride = x.rows.row_stride * x.rows.element_bytes;
    p.x_row_bytes = x.rows.columns * x.rows.element_bytes;
  } else {
    p.token_box = token_box(problem, instance.tile_m);
    p.token_map = make_tensor_map(x.rows, kLineBytes / x.rows.element_bytes, p.token_box, false);
  }

  // Under a limit every CTA counts as an SM, because the card spreads them before it stacks them.
  const int64_t capacity = settings.sm_count * (problem.limits_sms ? 1 : variant.ctas_per_sm);
  const int64_t tiles = most_tiles(problem, instance.tile_m, instance.tile_n);
  const int ctas = settings.splits > 1 ? tiles * settings.splits : smaller(tiles, capacity);
  launch_kernel(variant.kernels[problem.b.has_zero_points][problem.a_dtype],
                {dim3(ctas), 128 * p.warpgroups + 32 * variant.loader_warps, p.memory.bytes,
                 settings.splits, args.options.pdl != OCTILE_OFF, args.stream},
                p);
}

}  // namespace octile::mixed
