// The workspace and the launches of one chunk of an expert layer.
#include <utility>

#include "dispatch/moe.hpp"
#include "octile/common/cache_hints.hpp"

namespace octile {
namespace {

constexpr int kSortPrefetchBytes = 10'000'000;  // about what memory delivers while the sort runs
constexpr int kPrefetchedChoices = 8;
constexpr int kAlignment = 128;

int64_t block_scale_bytes(int64_t rows, int length) {
  return round_up(rows, 4) * ceil_div(length, 128) * sizeof(float);
}

// The sort, the two GEMMs and the weighted sum.
class SortedChunk : MoeCall {
 public:
  SortedChunk(const MoeCall& call, const MoeLaunches& launches)
      : MoeCall(call),
        launches_(launches),
        steps_(launches.steps()),
        w_(launches.workspace(problem)) {}

  void permute() const {
    route::PermuteParams params = {};
    params.choices = choices();
    params.sorted = sorted();
    params.x = input();
    params.input_weights = weights(true);
    params.out = cast_input();
    params.tokens = problem.tokens;
    params.scatters = !steps_.gathers;
    if (const int64_t row_bytes = data_bytes(args.gate_up.dtype, problem.hidden);
        args.gate_up.row_stride == row_bytes) {
      const int choices = smaller(problem.choices(), kPrefetchedChoices);
      const int bytes =
          smaller<int64_t>(kSortPrefetchBytes / choices, problem.gate_up_rows() * row_bytes);
      params.prefetch = {static_cast<const char*>(args.gate_up.data), args.gate_up.batch_stride,
                         bytes ? choices : 0, Divisor::of(bytes / 64)};
    }
    route::launch_permute(params, !problem.is_cast() && !steps_.uncast, queue);
  }

  void multiply_gate_up() const {
    const bool reads_x = steps_.uncast || (steps_.gathers && problem.is_cast());
    const octile_operand a =
        reads_x ? args.x : operand(cast_input(), problem.hidden, launches_.gate_up.problem.a_dtype);
    const route::CastRows h = cast_activation();
    // Keep x in L2, since it is read top_k times. It won't linger, since y overwrites it.
    const bool keeps_x = steps_.fuses_activation() && !reads_x;
    Fusion fusion = {};
    fusion.gather = {sorted().row_tokens, static_cast<const char*>(a.data), uint32_t(a.row_stride),
                     keeps_x ? kEvictLast : kEvictNormal};
    fusion.gate = {with_defaults(args.activation),
                   gate_up_result().bias,
                   h.data,
                   h.scale,
                   problem.inner,
                   w_.scale_pitch};
    octile_output out =
        steps_.uncast ? result(w_.h, problem.inner) : result(w_.gate_up, problem.gate_up_rows());
    // The FP8 epilogue that activates would also store the product, which only training needs.
    if (!steps_.uncast && steps_.fuses_activation()) out.data = nullptr;
    multiply(launches_.gate_up, a, out, false, fusion);
  }

  void activate() const {
    route::launch_activate({gate_up_result(), sorted(), cast_activation()}, problem.choices(),
                           queue);
  }

  void multiply_down() const {
    const int dtype = launches_.down.problem.a_dtype;
    multiply(launches_.down, operand(cast_activation(), problem.inner, dtype),
             result(w_.y, problem.hidden), true, {});
  }

  void combine() const {
    route::CombineParams params = {};
    params.cols = problem.hidden;
    params.out = args.out;
    if (!problem.gives_zeros()) {
      params.y = at<char>(w_.y);
      params.y_row_stride = problem.hidden * sizeof(uint16_t);
      params.y_rows = problem.choices();
      params.top_k = problem.top_k;
      params.rows = sorted().rows;
      params.routing_is_ready = true;
      params.discards = is_aligned(params.y, 128) && params.y_row_stride % 128 == 0;
      params.weights = weights(false);
      params.bias = {args.down_bias, args.down_bias_dtype};
      params.row_experts = sorted().row_experts;
    }
    route::launch_combine(params, OCTILE_BFLOAT16, problem.tokens, queue);
  }

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(args.workspace) + offset);
  }

  route::SortedRows sorted() const {
    return {at<int32_t>(w_.rows),
            at<int32_t>(w_.row_tokens),
            at<int32_t>(w_.row_experts),
            at<int32_t>(w_.ends),
            at<int32_t>(w_.group_experts),
            at<int32_t>(w_.tile_counters),
            problem.listed_groups(),
            steps_.uncast && problem.weights_on_input ? at<float>(w_.row_weights) : nullptr};
  }

  // Scales are row-major for the gathering loader, and column-major for the scale loader.
  route::CastRows cast_input() const {
    if (steps_.gathers)
      return {at<uint8_t>(w_.x), at<float>(w_.x_scales), blocks_of(problem.hidden), 1};
    return {at<uint8_t>(w_.x), at<float>(w_.x_scales), 1, w_.scale_pitch};
  }

  route::GateUp gate_up_result() const {
    return {at<void>(w_.gate_up),
            problem.inner,
            problem.gate_up_rows(),
            runs_of(problem.inner),
            {args.gate_up_bias, args.gate_up_bias_dtype},
            with_defaults(args.activation),
            is_plain_silu(args.activation) && !args.gate_up_bias};
  }

  route::CastRows cast_activation() const {
    return {at<uint8_t>(w_.h), at<float>(w_.h_scales), 1, w_.scale_pitch};
  }

  static octile_operand operand(const route::CastRows& rows, int length, int dtype) {
    octile_operand a = {};
    a.data = rows.data, a.row_stride = length, a.dtype = dtype;
    a.scale = rows.scale, a.block_rows = 1;
    a.scale_row_stride = rows.scale_row_stride, a.scale_k_stride = rows.scale_k_stride;
    return a;
  }

  octile_output result(int64_t offset, int length) const {
    return {at<void>(offset), length, 0, OCTILE_BFLOAT16, 0};
  }

  void multiply(const MoeGemm& gemm, const octile_operand& a, const octile_output& out,
                bool is_down, const Fusion& fusion) const {
    octile_gemm_args part = {};
    part.a = a;
    part.b = is_down ? args.down : args.gate_up;
    part.b_format = is_down ? args.down_format : args.gate_up_format;
    part.out = out;
    part.workspace = at<void>(is_down ? w_.h_cast : w_.x);
    part.groups = sorted().ends;
    part.options.pdl = args.options.pdl;
    part.options.constant_b = true;  // whatever wrote the weights ended before the sort began
    part.stream = args.stream;
    const ExpertRouting routing = {sorted().group_experts,
                                   problem.listed_groups(),
                                   is_down,
                                   sorted().tile_counters + is_down,
                                   problem.tokens,
                                   is_down ? nullptr : sorted().row_weights};
    gemm.instance->family->launch(
        {part, gemm.problem, *gemm.instance, gemm.settings, fusion, &routing});
  }

  const MoeLaunches& launches_;
  const MoeSteps steps_;
  const MoeWorkspace w_;
};

}  // namespace

MoeWorkspace lay_out_workspace(const MoeProblem& p, const MoeSteps& steps, const CastBytes& casts) {
  MoeWorkspace w = {};
  int64_t next = 0;
  const auto take = [&](int64_t bytes) {
    w.bytes = larger(w.bytes, next + bytes);
    return std::exchange(next, round_up(next + bytes, kAlignment));
  };
  const int64_t choices = p.choices();
  for (int64_t* table : {&w.rows, &w.row_tokens, &w.row_experts})
    *table = take(choices * sizeof(int32_t));
  for (int64_t* list : {&w.ends, &w.group_experts})
    *list = take(p.listed_groups() * sizeof(int32_t));
  w.tile_counters = take(2 * sizeof(int32_t));
  const int64_t y_bytes = choices * p.hidden * sizeof(uint16_t);
  if (steps.uncast) {
    w.row_weights = take(p.weights_on_input * choices * sizeof(float));
    // The cast x is dead before h is cast or y is written. If h is cast, it is dead before y, too.
    w.h_cast = take(casts.h);
    w.h = take(choices * p.inner * sizeof(uint16_t));
    w.y = casts.h > 0 ? w.h : next;
    w.x = casts.x <= casts.h ? w.h_cast : take(casts.x);
    w.bytes = larger(w.bytes, w.y + y_bytes);
    return w;
  }
  w.scale_pitch = round_up(choices, 4);
  w.h = take(choices * p.inner);
  w.h_scales = take(block_scale_bytes(choices, p.inner));
  w.y = take(y_bytes);

  // x is dead before y is written. If the activation has its own launch, x is dead before h, too.
  next = steps.fuses_activation() ? w.y : w.h;
  const int64_t x_rows = !steps.gathers ? choices : p.is_cast() ? 0 : p.tokens;
  w.x = take(x_rows * p.hidden);
  w.x_scales = take(block_scale_bytes(x_rows, p.hidden));
  next = larger(next, w.y);
  if (!steps.fuses_activation()) w.gate_up = take(choices * p.gate_up_rows() * sizeof(uint16_t));
  return w;
}

MoeWorkspace MoeLaunches::workspace(const MoeProblem& p) const {
  if (!gate_up.instance) return {};
  const auto cast_bytes = [](const MoeGemm& gemm, int rows) {
    return gemm.instance->family->cast_bytes(*gemm.instance, gemm.problem, rows);
  };
  return lay_out_workspace(p, steps(),
                           {cast_bytes(gate_up, p.tokens), cast_bytes(down, p.choices())});
}

void launch_moe(const octile_moe_args& args, const MoeRequest& r, const MoeLaunches& launches) {
  const route::Queue queue = {args.stream, r.gate_up.sm_count, args.options.pdl != OCTILE_OFF};
  const MoeCall call = {args, r.problem, queue, r.gate_up.problem.limits_sms != 0};
  if (launches.whole) return launches.whole->family->launch(call, *launches.whole);
  const SortedChunk chunk(call, launches);
  if (!r.problem.gives_zeros()) {
    chunk.permute();
    chunk.multiply_gate_up();
    if (!launches.steps().fuses_activation()) chunk.activate();
    chunk.multiply_down();
  }
  chunk.combine();
}

}  // namespace octile
