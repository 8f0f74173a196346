#include "dispatch/moe_launch.hpp"

#include "families/tuned/tuned.hpp"
#include "host/device.hpp"
#include "host/tensor_map.hpp"
#include "launch/route.hpp"
#include "octile/common/cache_hints.hpp"
#include "octile/moe/direct/params.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

// About what memory delivers while the sort runs, or while the direct kernels hand over.
constexpr int kSortPrefetchBytes = 10'000'000, kHandOverPrefetchBytes = 6'000'000;
constexpr int kPrefetchedChoices = 8;

int blocks_of(int length) { return ceil_div(length, route::kBlock); }
Divisor runs_of(int length) { return Divisor::of(blocks_of(length) * route::kRunsPerBlock); }

class Chunk {
 public:
  Chunk(const octile_moe_args& args, const MoeProblem& problem, const MoeLaunches& launches)
      : args_(args),
        p_(problem),
        launches_(launches),
        steps_(launches.steps()),
        w_(lay_out_workspace(problem, steps_)),
        queue_{args.stream, launches.sm_count, args.options.pdl != OCTILE_OFF} {}

  void run_direct() const {
    direct::Params params = {};
    params.choices = choices();
    params.x = input();
    params.gate_up = gate_up_result();
    params.input_weights = weights(true);
    params.output_weights = weights(false);
    params.down_bias = {args_.down_bias, args_.down_bias_dtype};
    params.out = args_.out;
    params.tokens = p_.tokens;
    launch_direct(launches_.direct->gate_up_kernels[p_.gate_up.format == kMxfp4], params,
                  args_.gate_up, args_.gate_up_format, 2 * p_.inner, p_.hidden, p_.tokens);
    launch_direct(launches_.direct->down_kernels[p_.down.format == kMxfp4], params, args_.down,
                  args_.down_format, p_.hidden, p_.inner, p_.choices());
  }

  void permute() const {
    route::PermuteParams params = {};
    params.choices = choices();
    params.sorted = sorted();
    params.x = input();
    params.input_weights = weights(true);
    params.out = cast_input();
    params.tokens = p_.tokens;
    params.scatters = !steps_.gathers;
    if (const int64_t row_bytes = data_bytes(args_.gate_up.dtype, p_.hidden);
        args_.gate_up.row_stride == row_bytes) {
      const int choices = smaller(p_.choices(), kPrefetchedChoices);
      const int bytes = smaller<int64_t>(kSortPrefetchBytes / choices, 2 * p_.inner * row_bytes);
      params.prefetch = {static_cast<const char*>(args_.gate_up.data), args_.gate_up.batch_stride,
                         bytes ? choices : 0, Divisor::of(bytes / 64)};
    }
    route::launch_permute(params, !p_.is_cast(), queue_);
  }

  void multiply_gate_up() const {
    const bool reads_x = steps_.gathers && p_.is_cast();
    const octile_operand a =
        reads_x ? args_.x : operand(cast_input(), p_.hidden, launches_.gate_up.problem.a_dtype);
    const route::CastRows h = cast_activation();
    // Each token is read top_k times. Its lines don't linger in L2, since y then overwrites them.
    const bool keeps_x = steps_.gated && !reads_x;
    tuned::Fusion fusion = {};
    fusion.gather = {sorted().row_tokens, static_cast<const char*>(a.data), uint32_t(a.row_stride),
                     keeps_x ? kEvictLast : kEvictNormal};
    fusion.gate = {with_defaults(args_.activation),
                   gate_up_result().bias,
                   h.data,
                   h.scale,
                   p_.inner,
                   w_.scale_pitch};
    multiply(launches_.gate_up, a, w_.gate_up, false, fusion);
  }

  void activate() const {
    route::launch_activate({gate_up_result(), sorted(), cast_activation()}, p_.choices(), queue_);
  }

  void multiply_down() const {
    multiply(launches_.down, operand(cast_activation(), p_.inner, OCTILE_E4M3), w_.y, true, {});
  }

  void combine() const {
    route::CombineParams params = {};
    params.cols = p_.hidden;
    params.out = args_.out;
    if (!p_.gives_zeros()) {
      params.y = at<char>(w_.y);
      params.y_row_stride = p_.hidden * sizeof(uint16_t);
      params.y_rows = p_.choices();
      params.top_k = p_.top_k;
      params.rows = sorted().rows;
      params.routing_is_ready = true;
      params.discards = is_aligned(params.y, 128) && params.y_row_stride % 128 == 0;
      params.weights = weights(false);
      params.bias = {args_.down_bias, args_.down_bias_dtype};
      params.row_experts = sorted().row_experts;
    }
    route::launch_combine(params, OCTILE_BFLOAT16, p_.tokens, queue_);
  }

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(args_.workspace) + offset);
  }

  route::Choices choices() const {
    return {args_.expert_ids,     args_.expert_map, args_.ids_dtype == OCTILE_INT64,
            p_.all_experts,       p_.experts,       p_.choices(),
            Divisor::of(p_.top_k)};
  }

  // The routing weights, if they belong on this side of the experts.
  Floats weights(bool on_input) const {
    return {on_input == bool(p_.weights_on_input) ? args_.weights : nullptr, args_.weights_dtype};
  }

  route::Input input() const {
    const octile_operand& x = args_.x;
    const int64_t row_bytes = p_.tokens > 1 ? x.row_stride * element_bytes(x.dtype) : 0;
    return {static_cast<const char*>(x.data),
            row_bytes,
            x.scale,
            x.scale_row_stride,
            x.scale_k_stride,
            x.dtype,
            p_.hidden,
            runs_of(p_.hidden)};
  }

  route::SortedRows sorted() const {
    return {at<int32_t>(w_.rows), at<int32_t>(w_.row_tokens),    at<int32_t>(w_.row_experts),
            at<int32_t>(w_.ends), at<int32_t>(w_.group_experts), at<int32_t>(w_.tile_counters),
            p_.listed_groups()};
  }

  // A gathered token's scales lie together, and scattered rows' as the scale loader copies them
  // fastest.
  route::CastRows cast_input() const {
    if (steps_.gathers) return {at<uint8_t>(w_.x), at<float>(w_.x_scales), blocks_of(p_.hidden), 1};
    return {at<uint8_t>(w_.x), at<float>(w_.x_scales), 1, w_.scale_pitch};
  }

  route::GateUp gate_up_result() const {
    return {at<void>(w_.gate_up),
            p_.inner,
            runs_of(p_.inner),
            {args_.gate_up_bias, args_.gate_up_bias_dtype},
            with_defaults(args_.activation),
            is_plain_silu(args_.activation) && !args_.gate_up_bias};
  }

  route::CastRows cast_activation() const {
    return {at<uint8_t>(w_.h), at<float>(w_.h_scales), 1, w_.scale_pitch};
  }

  static octile_operand operand(const route::CastRows& rows, int length, int dtype) {
    return {rows.data,           rows.scale, length, 0, rows.scale_row_stride,
            rows.scale_k_stride, 0,          dtype,  1};
  }

  // `vectors` are the rows of its operand.
  void launch_direct(const void* kernel, direct::Params params, const octile_operand& m,
                     const octile_format& format, int rows, int depth, int vectors) const {
    const direct::Instance& instance = *launches_.direct;
    const Scales s = describe_scales(m, format, rows, depth, p_.experts);
    params.matrices = {static_cast<const char*>(m.data),
                       s.data,
                       m.batch_stride,
                       s.batch_stride,
                       uint32_t(m.row_stride),
                       uint32_t(s.row_stride),
                       uint32_t(s.k_stride),
                       s.type,
                       s.shift,
                       s.mx_stride,
                       s.as_words};
    params.depth = depth;
    params.pairs = Divisor::of(rows / 2);
    params.blocks = Divisor::of(blocks_of(depth));
    const int ctas = queue_.sm_count * (launches_.limits_sms ? 1 : instance.ctas_per_sm);
    const int busy_warps =
        smaller<int64_t>(int64_t{p_.tokens} * (rows / 2), ctas * instance.threads / 32);
    params.prefetch_blocks = ceil_div(kHandOverPrefetchBytes, 2 * route::kBlock * busy_warps);
    const int shared_bytes = vectors * params.blocks.value * direct::kBlockBytes;
    launch_kernel(kernel,
                  {dim3(ctas), instance.threads, shared_bytes, 1, queue_.dependent, queue_.stream},
                  params);
  }

  void multiply(const MoeGemm& gemm, const octile_operand& a, int64_t out, bool is_down,
                const tuned::Fusion& fusion) const {
    octile_gemm_args args = {};
    args.a = a;
    args.b = is_down ? args_.down : args_.gate_up;
    args.b_format = is_down ? args_.down_format : args_.gate_up_format;
    args.out = {at<void>(out), gemm.problem.n, 0, OCTILE_BFLOAT16, 0};
    args.groups = sorted().ends;
    args.options.pdl = args_.options.pdl;
    args.options.constant_b = true;  // whatever wrote the weights ended before the sort began
    args.stream = args_.stream;
    const tuned::LayerPart layer = {sorted().group_experts, p_.listed_groups(), is_down,
                                    sorted().tile_counters + is_down, fusion};
    tuned::launch(args, gemm.problem, *gemm.instance, gemm.settings, &layer);
  }

  const octile_moe_args& args_;
  const MoeProblem& p_;
  const MoeLaunches& launches_;
  const MoeSteps steps_;
  const MoeWorkspace w_;
  const route::Queue queue_;
};

}  // namespace

int64_t direct_shared_bytes(const MoeProblem& p) {
  return larger(int64_t{p.tokens} * blocks_of(p.hidden),
                int64_t{p.choices()} * blocks_of(p.inner)) *
         direct::kBlockBytes;
}

void launch_moe(const octile_moe_args& args, const MoeProblem& problem,
                const MoeLaunches& launches) {
  const Chunk chunk(args, problem, launches);
  if (launches.direct) return chunk.run_direct();
  if (!problem.gives_zeros()) {
    chunk.permute();
    chunk.multiply_gate_up();
    if (!launches.steps().gated) chunk.activate();
    chunk.multiply_down();
  }
  chunk.combine();
}

}  // namespace octile
