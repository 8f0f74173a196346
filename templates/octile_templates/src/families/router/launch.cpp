// The launches of octile_select_experts: any unfused norm, the product, and the choice.
#include "families/router/router.hpp"
#include "host/tensor_map.hpp"
#include "problem/checks.hpp"

namespace octile::router {
namespace {

constexpr int kStagesBytes = 200 * 1024;
constexpr int kChooseSharedBytes = 64 * 1024;  // unless one token needs more
constexpr int kChoosersPerSm = 4;

class Call {
 public:
  Call(const octile_select_experts_args& args, int shared_experts, const Plan& plan,
       const Device& device)
      : a_(args), shared_experts_(shared_experts), plan_(plan), sm_count_(device.sm_count) {}

  void run() const {
    const bool normalizes_first = a_.norm_weight && !(plan_.instance && plan_.instance->fuses_norm);
    if (normalizes_first) {
      const int threads = round_up(a_.hidden / kRun, 32);
      start(kNormKernels[a_.x_dtype], a_.tokens, smaller(threads, kMostThreads), 0, norm());
    }
    if (!plan_.instance) return;
    const Rows x = normalizes_first ? norm().normed : norm().x;
    plan_.instance->kind == Kind::kFew ? multiply_few(x) : multiply_tiled(x);
    choose();
  }

 private:
  template <class... Params>
  void start(const void* kernel, dim3 grid, int threads, int shared, const Params&... p) const {
    launch_kernel(kernel, {grid, threads, shared, 1, true, a_.stream}, p...);
  }

  char* workspace(int64_t offset) const { return static_cast<char*>(a_.workspace) + offset; }

  // The stride of a single row may be anything.
  static Rows rows(const void* data, int64_t count, int64_t stride, int dtype) {
    return {static_cast<char*>(const_cast<void*>(data)),
            data && count > 1 ? stride * element_bytes(dtype) : 0};
  }

  Rows router() const { return rows(a_.router, a_.experts, a_.router_row_stride, a_.router_dtype); }

  Norm norm() const {
    return {rows(a_.x, a_.tokens, a_.x_row_stride, a_.x_dtype),
            rows(a_.residual, a_.tokens, a_.residual_row_stride, a_.x_dtype),
            rows(a_.normed, a_.tokens, a_.normed_row_stride, a_.x_dtype),
            {a_.norm_weight, a_.norm_weight_dtype},
            int(a_.hidden),
            a_.eps,
            1.0f / a_.hidden};
  }

  Partials partials() const {
    char* squares = plan_.instance->fuses_norm ? workspace(plan_.workspace.squares) : nullptr;
    return {static_cast<float*>(a_.workspace), reinterpret_cast<float*>(squares), plan_.splits,
            int(a_.tokens), pitch_of(a_)};
  }

  void multiply_few(const Rows& x) const {
    const int warp_steps = larger(ceil_div(plan_.split_steps, kFewWarps), 2);
    const FewParams p = {x,
                         norm().residual,
                         router(),
                         rows(a_.norm_weight, 1, 0, 0),
                         partials(),
                         int(a_.experts),
                         int(a_.hidden),
                         plan_.split_steps * kFewStep,
                         warp_steps * kFewStep};
    const dim3 grid(ceil_div(a_.experts, kFewTile), plan_.splits, ceil_div(a_.tokens, kFewTile));
    const int warps = ceil_div(plan_.split_steps, warp_steps);
    start(plan_.instance->kernel, grid, 32 * warps, warps * kFewTile * kFewPitch * sizeof(float),
          p);
  }

  // Describes an operand to TMA, after writing out its terms if it has several.
  CUtensorMap operand(const Rows& from, int dtype, int count, int terms, int64_t offset,
                      int box_rows) const {
    Matrices matrices = {from.data, 2, a_.hidden, count, 1, from.stride / 2, 0};
    if (terms > 1) {
      const TermsParams p = {from, workspace(offset), dtype, count, int(a_.hidden)};
      start(kTermsKernel, count, kTermsThreads, 0, p);
      matrices = {p.to, 2, a_.hidden, count, terms, a_.hidden, count * a_.hidden};
    }
    return make_tensor_map(matrices, kTileK, box_rows, true);
  }

  void multiply_tiled(const Rows& x) const {
    const int box_experts = smaller<int>(plan_.tile_experts, a_.experts);
    const CUtensorMap x_map = operand(x, a_.x_dtype, a_.tokens, plan_.x_terms,
                                      plan_.workspace.x_terms, plan_.tile_tokens);
    const CUtensorMap router_map =
        operand(router(), a_.router_dtype, a_.experts, plan_.router_terms,
                plan_.workspace.router_terms, box_experts);
    TiledParams p = {};
    p.out = partials();
    p.tile_tokens = plan_.tile_tokens;
    p.tile_experts = plan_.tile_experts;
    const int warpgroups = ceil_div(p.tile_tokens, kWarpgroupTokens);
    p.stage_bytes = (kTileExperts + warpgroups * kWarpgroupTokens) * kTileRowBytes;
    p.loaded_bytes = (box_experts + p.tile_tokens) * kTileRowBytes;
    p.expert_tiles = Divisor::of(ceil_div(a_.experts, p.tile_experts));
    p.blocks = Divisor::of(ceil_div(a_.hidden, kTileK));
    p.steps = plan_.steps;
    p.split_steps = plan_.split_steps;
    p.term_pairs = term_pairs(plan_).list;
    const dim3 grid(ceil_div(a_.tokens, p.tile_tokens) * p.expert_tiles.value, plan_.splits);
    // Past one wave, two small CTAs share an SM: one multiplies while the other starts or stores.
    const bool shares_sm = int64_t{grid.x} * grid.y > sm_count_ && warpgroups <= 2;
    p.stages = smaller((kStagesBytes >> shares_sm) / p.stage_bytes, kMostStages);
    start(plan_.instance->kernel, grid, 128 * warpgroups + 32,
          p.stages * p.stage_bytes + kStageAlignment, x_map, router_map, p);
  }

  void choose() const {
    ChooseParams p = {};
    p.in = partials();
    p.bias = {a_.bias, a_.bias_dtype};
    p.selection_bias = {a_.selection_bias, a_.selection_bias_dtype};
    p.is_padding = a_.is_padding;
    p.ids = a_.expert_ids;
    p.weights = a_.weights;
    p.experts = a_.experts;
    p.top_k = a_.top_k;
    p.shared_experts = shared_experts_;
    p.scoring = a_.scoring;
    p.renormalizes = a_.renormalize;
    p.scale = a_.scale ? a_.scale : 1;
    p.groups = a_.groups;
    p.top_groups = a_.top_groups;
    p.group_size = Divisor::of(p.experts / larger(p.groups, 1));
    plan_.chooses_by_cta ? choose_by_cta(p) : choose_by_warp(p);
  }

  void choose_by_cta(ChooseParams p) const {
    p.norm = norm();
    const int threads = round_up(p.experts, 32);
    const int pieces = p.in.squares ? ceil_div(p.norm.hidden, kRun * threads) : 0;
    start(kChooseByCta, dim3(p.in.tokens, 1 + pieces), threads, cta_choice_bytes(threads), p);
  }

  void choose_by_warp(ChooseParams p) const {
    while (p.group_shift < 5 && p.groups << (p.group_shift + 1) <= 32) ++p.group_shift;
    p.quads = Divisor::of(ceil_div(p.experts, 4));
    const int token_bytes = p.token_words() * sizeof(uint32_t);
    p.cta_tokens = smaller(ceil_div(p.in.tokens, kChoosersPerSm * sm_count_),
                           clamp(kChooseSharedBytes / token_bytes, 1, kChooseWarps));
    start(kChooseByWarp, ceil_div(p.in.tokens, p.cta_tokens), 32 * kChooseWarps,
          p.cta_tokens * token_bytes, p);
  }

  const octile_select_experts_args& a_;
  const int shared_experts_;
  const Plan& plan_;
  const int sm_count_;
};

}  // namespace

void launch(const octile_select_experts_args& args, int shared_experts, const Plan& plan,
            const Device& device) {
  Call(args, shared_experts, plan, device).run();
}

}  // namespace octile::router
