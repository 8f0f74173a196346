// octile_gate_up: an FP8 GEMM with the gated epilogue. In training it also gathers its rows,
// and for an ungated activation it does only that.
#include "dispatch/plan_cache.hpp"
#include "dispatch/selector.hpp"
#include "octile/common/cache_hints.hpp"
#include "problem/checks.hpp"

namespace octile {
namespace {

constexpr int kRememberedPlans = 256;

// Checks the arguments that a grouped GEMM's own checks don't cover, and returns that GEMM.
octile_gemm_args check_gate_up(const octile_gate_up_args& a) {
  const int64_t rows = checked_size(a.rows, "rows"), tokens = checked_size(a.tokens, "tokens");
  const int64_t experts = checked_size(a.experts, "experts");
  const int64_t hidden = checked_size(a.hidden, "hidden");
  const int64_t inner = checked_size(a.inner, "inner", kMaxSize / 2);
  const bool is_dense = !a.ends && !a.row_tokens && experts == 1 && rows == tokens;
  check_activation(a.activation);
  const bool gated = !a.activation.ungated;
  const int64_t width = gated ? 2 * inner : inner, multiple = gated ? 64 : 16;
  require((is_dense || rows % 128 == 0) && hidden > 0 && hidden % 16 == 0 && inner % multiple == 0,
          "rows is ", rows, ", hidden ", hidden, " and inner ", inner,
          "; they must be multiples of 128, 16 and ", multiple, ", and hidden positive");
  require_support(gated || !(is_dense || a.bias || a.data || a.scale),
                  "the activation is ungated, for which this call only gathers and multiplies; use "
                  "octile_gemm and octile_cast, or leave bias, data and scale NULL");
  if (rows == 0 || tokens == 0 || experts == 0 || inner == 0) return {};
  require(a.x.dtype == OCTILE_E4M3 && a.x.block_rows == 1,
          "x must be OCTILE_E4M3 with block_rows = 1; cast it in 1x128 blocks");
  require(a.gate_up.dtype == OCTILE_E4M3 &&
              (a.gate_up.block_rows == 128 || (is_dense && a.gate_up.scale_k_stride == 0)),
          "gate_up must be OCTILE_E4M3 with block_rows = 128; cast it in 128x128 blocks");
  check_operand(a.x, {}, "x", tokens, hidden, 1, false);
  check_weights(a.gate_up, {}, "gate_up", width, hidden, experts, false);
  require_support(is_dense || tokens == 1 || 1.0 * tokens * a.x.row_stride <= 0x1p31,
                  "x spans over 2^31 bytes; use octile_gather_quantize and octile_gemm");
  check_address(a.ends, sizeof(int32_t), !is_dense, "", "ends");
  check_address(a.row_tokens, sizeof(int32_t), !is_dense, "", "row_tokens");
  check_address(a.bias, sizeof(float), false, "", "bias");
  check_address(a.product, 16, !is_dense, "", "product");
  check_address(a.data, 16, gated, "", "data");
  check_address(a.scale, sizeof(float), gated, "", "scale");
  const std::initializer_list<Footprint> written = {
      {"product", a.product, 2, {{rows * width}}},
      {"data", a.data, 1, {{rows * inner}}},
      {"scale", a.scale, sizeof(float), {{ceil_div(inner, 128), round_up(rows, 4)}, {rows}}}};
  check_apart(written, {{"ends", a.ends, sizeof(int32_t), {{experts}}},
                        {"row_tokens", a.row_tokens, sizeof(int32_t), {{rows}}},
                        {"bias", a.bias, sizeof(float), {{experts * width}}}});
  check_apart_from_weight(written, {"x", "x.scale"}, a.x, {}, 1, tokens, hidden);
  check_apart_from_weight(written, {"gate_up", "gate_up.scale"}, a.gate_up, {}, experts, width,
                          hidden);

  octile_gemm_args gemm = {};
  gemm.m = rows, gemm.n = width, gemm.k = hidden, gemm.batch = experts;
  gemm.a = a.x, gemm.b = a.gate_up;
  if (tokens == 1) gemm.a.row_stride = hidden, gemm.a.scale_row_stride = 0;
  gemm.out = {a.product, width, 0, OCTILE_BFLOAT16, 0};
  gemm.layout = is_dense ? OCTILE_DENSE : OCTILE_OFFSETS, gemm.groups = a.ends;
  gemm.alignment = 1;  // the instances that gather are compiled for no other
  gemm.options = a.options, gemm.stream = a.stream;
  return gemm;
}

void run_gate_up(const octile_gate_up_args& a) {
  const octile_gemm_args gemm = check_gate_up(a);
  if (gemm.m == 0) return;
  const Device device = stream_device(a.stream);
  Request request = check_request(gemm, device, !a.product);  // which spares the check of `out`
  if (!a.activation.ungated) request.problem.epilogue = gated_epilogue();
  request.problem.gathers = a.row_tokens != nullptr;
  static PlanCache<Request, Choice, kRememberedPlans> cache;
  const Choice choice = cache.find(request, [&] { return select(request, require_card(device)); });
  Fusion fusion = {};
  fusion.gather = {a.row_tokens, static_cast<const char*>(a.x.data), uint32_t(gemm.a.row_stride),
                   kEvictNormal};
  fusion.gate = {with_defaults(a.activation),
                 {a.bias, OCTILE_FLOAT32},
                 static_cast<uint8_t*>(a.data),
                 a.scale,
                 int(a.inner),
                 int(round_up(a.rows, 4))};
  choice.instance->family->launch(
      {gemm, request.problem, *choice.instance, choice.settings, fusion});
}

}  // namespace
}  // namespace octile

octile_status octile_gate_up(const octile_gate_up_args* given) {
  using namespace octile;
  return guarded([&] { run_gate_up(checked_struct(given, "octile_gate_up_args")); });
}
