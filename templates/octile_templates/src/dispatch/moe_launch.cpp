#include "dispatch/moe_launch.hpp"

#include "dispatch/moe_workspace.hpp"
#include "octile/common/cache_hints.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr int kSortPrefetchBytes = 10'000'000;  // about what memory delivers while the sort runs
constexpr int kPrefetchedChoices = 8;

// The sort, the two GEMMs and the weighted sum.
class SortedChunk : MoeCall {
 public:
  SortedChunk(const MoeCall& call, const MoeLaunches& launches)
      : MoeCall(call),
        launches_(launches),
        steps_(launches.steps()),
        w_(lay_out_workspace(problem, steps_)) {}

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
          smaller<int64_t>(kSortPrefetchBytes / choices, 2 * problem.inner * row_bytes);
      params.prefetch = {static_cast<const char*>(args.gate_up.data), args.gate_up.batch_stride,
                         bytes ? choices : 0, Divisor::of(bytes / 64)};
    }
    route::launch_permute(params, !problem.is_cast(), queue);
  }

  void multiply_gate_up() const {
    const bool reads_x = steps_.gathers && problem.is_cast();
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
    multiply(launches_.gate_up, a, w_.gate_up, false, fusion);
  }

  void activate() const {
    route::launch_activate({gate_up_result(), sorted(), cast_activation()}, problem.choices(),
                           queue);
  }

  void multiply_down() const {
    multiply(launches_.down, operand(cast_activation(), problem.inner, OCTILE_E4M3), w_.y, true,
             {});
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
    return {at<int32_t>(w_.rows),   at<int32_t>(w_.row_tokens),    at<int32_t>(w_.row_experts),
            at<int32_t>(w_.ends),   at<int32_t>(w_.group_experts), at<int32_t>(w_.tile_counters),
            problem.listed_groups()};
  }

  // Scales are row-major for the gathering loader, and column-major for the scale loader.
  route::CastRows cast_input() const {
    if (steps_.gathers)
      return {at<uint8_t>(w_.x), at<float>(w_.x_scales), blocks_of(problem.hidden), 1};
    return {at<uint8_t>(w_.x), at<float>(w_.x_scales), 1, w_.scale_pitch};
  }

  route::GateUp gate_up_result() const { return gate_up_at(at<void>(w_.gate_up)); }

  route::CastRows cast_activation() const {
    return {at<uint8_t>(w_.h), at<float>(w_.h_scales), 1, w_.scale_pitch};
  }

  static octile_operand operand(const route::CastRows& rows, int length, int dtype) {
    return {rows.data,           rows.scale, length, 0, rows.scale_row_stride,
            rows.scale_k_stride, 0,          dtype,  1};
  }

  void multiply(const MoeGemm& gemm, const octile_operand& a, int64_t out, bool is_down,
                const Fusion& fusion) const {
    octile_gemm_args part = {};
    part.a = a;
    part.b = is_down ? args.down : args.gate_up;
    part.b_format = is_down ? args.down_format : args.gate_up_format;
    part.out = {at<void>(out), gemm.problem.n, 0, OCTILE_BFLOAT16, 0};
    part.groups = sorted().ends;
    part.options.pdl = args.options.pdl;
    part.options.constant_b = true;  // whatever wrote the weights ended before the sort began
    part.stream = args.stream;
    const ExpertRouting routing = {sorted().group_experts, problem.listed_groups(), is_down,
                                   sorted().tile_counters + is_down};
    gemm.instance->family->launch(
        {part, gemm.problem, *gemm.instance, gemm.settings, fusion, &routing});
  }

  const MoeLaunches& launches_;
  const MoeSteps steps_;
  const MoeWorkspace w_;
};

}  // namespace

void launch_moe(const octile_moe_args& args, const MoeProblem& problem,
                const MoeLaunches& launches) {
  const route::Queue queue = {args.stream, launches.sm_count, args.options.pdl != OCTILE_OFF};
  const MoeCall call = {args, problem, queue, launches.limits_sms};
  if (launches.whole) return launches.whole->family->launch(call, *launches.whole);
  const SortedChunk chunk(call, launches);
  if (!problem.gives_zeros()) {
    chunk.permute();
    chunk.multiply_gate_up();
    if (!launches.steps().fuses_activation()) chunk.activate();
    chunk.multiply_down();
  }
  chunk.combine();
}

}  // namespace octile
