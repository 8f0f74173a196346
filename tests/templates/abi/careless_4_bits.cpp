// Packs 4-bit weights, and runs linears and expert layers on uncast input, with extreme values.
// Each call must succeed, or be refused with a message before the card sees it.
#include <octile.h>

#include <cstdlib>
#include <string>

#include "careless.hpp"

namespace {

constexpr int kMostLaunches = 20;  // 2^30 tokens take too long

struct Weight {
  octile_operand operand = {};
  octile_format format = {};
};

void change_weight(Weight& weight) {
  change_operand(weight.operand);
  Weight& args = weight;
  CHANGE(operand.zero_point), CHANGE(operand.global_scale), CHANGE(operand.row_exponent);
  CHANGE(operand.global_scale_row_stride), CHANGE(operand.global_scale_batch_stride);
  CHANGE(operand.row_exponent_batch_stride);
  CHANGE(format.scale_type), CHANGE(format.block_cols), CHANGE(format.scale_block_stride);
}

// MXFP4, INT4 or NVFP4, by `kind`, as it is published. It takes six buffers from `buffer` on.
octile_pack_args published(int kind, int64_t batch, int64_t rows, int64_t k, int buffer) {
  octile_pack_args args = {sizeof args, rows, k, batch};
  args.format = {OCTILE_SCALES_E8M0, 32};
  if (kind == 1) args.format = {int32_t(generator() % 3), int32_t(pick({32, 64, 128, -1}))};
  if (kind == 2) args.format = {OCTILE_SCALES_E4M3, 16};
  octile_operand& w = args.weight;
  w.data = address(buffer), w.scale = address<float>(buffer + 1);
  w.dtype = kind == 1 ? OCTILE_UINT4 : OCTILE_E2M1, w.block_rows = 1;
  w.row_stride = uint64_t(k) / 2, w.batch_stride = uint64_t(rows) * w.row_stride;
  w.scale_row_stride = args.format.block_cols < 0 ? 1 : uint64_t(k) / args.format.block_cols;
  w.scale_k_stride = 1, w.scale_batch_stride = uint64_t(rows) * w.scale_row_stride;
  if (kind == 1 && generator() % 2) w.zero_point = address<uint8_t>(buffer + 2);
  if (kind == 2) w.global_scale = address<float>(buffer + 2), w.global_scale_batch_stride = 1;
  args.data = address(buffer + 3), args.scale = address(buffer + 4);
  if (generator() % 2) args.row_exponent = address(buffer + 5);
  return args;
}

// Packs it, unless a careless change gets that refused.
Weight packed(octile_pack_args args, bool is_careless) {
  Weight weight = {args.weight, args.format};
  if (is_careless && generator() % 4 == 0) {
    change_weight(weight), CHANGE(zero_point), CHANGE(row_exponent);
    args.weight = weight.operand, args.format = weight.format;
  }
  int64_t data_bytes = 0, scale_bytes = 0;
  EXPECT(clean(octile_pack_bytes(&args, &data_bytes, &scale_bytes)));
  EXPECT(clean(octile_pack(&args, &weight.operand, &weight.format)));
  if (is_careless && generator() % 4 == 0) change_weight(weight);
  return weight;
}

const char* uncast_kernel() {
  for (int tries = 0; tries < 100; ++tries) {
    const char* name = random_kernel();
    if (name[0] == 'm' || name[0] == 's') return name;  // mixed or streaming
  }
  return nullptr;
}

void vary(octile_options& args, bool is_careless) {
  args.cast_input = generator() % 3, args.batch_invariant = generator() % 8 == 0;
  if (generator() % 8 == 0) args.sm_limit = generator() % 20;
  if (!is_careless) return;
  if (generator() % 4 == 0) args.kernel = generator() % 4 ? uncast_kernel() : random_kernel();
  if (generator() % 4 == 0) change_options(args), CHANGE(cast_input), CHANGE(reserved);
}

int64_t size(std::initializer_list<int64_t> usual, bool is_careless) {
  return is_careless ? extent(pick(usual)) : pick(usual);
}

// A careful call must run, in a workspace of just the bound for the most rows.
void call_linear(bool is_careless) {
  octile_gemm_args args =
      valid_gemm(size({1, 7, 20, 130, 9001}, is_careless), size({8, 264, 7168, 28680}, is_careless),
                 size({128, 384, 5120}, is_careless));
  context = " linear " + std::to_string(args.m) + "x" + std::to_string(args.n) + "x" +
            std::to_string(args.k);
  const Weight b = packed(published(generator() % 3, 1, args.n, args.k, 1), is_careless);
  args.b = b.operand, args.b_format = b.format;
  args.a.data = address(7), args.a.dtype = generator() % 2;
  args.out.data = address(8), args.out.dtype = generator() % 3;
  args.workspace = address(9);
  vary(args.options, is_careless);
  if (is_careless && generator() % 4 == 0) change_operand(args.a);

  octile_plan plan = {sizeof plan};
  const octile_status bounded = octile_linear_workspace_bound(&args, &args.workspace_bytes);
  EXPECT(clean(bounded));
  if (!is_careless) args.m = 1 + generator() % args.m;
  const octile_status planned = octile_linear_plan(&args, &plan);
  EXPECT(clean(planned));
  if (planned == OCTILE_SUCCESS && bounded == OCTILE_SUCCESS)
    EXPECT(plan.workspace_bytes <= args.workspace_bytes);
  const octile_status status = octile_linear(&args);
  EXPECT(is_careless || status == OCTILE_SUCCESS);
  if (status == OCTILE_SUCCESS && !is_careless && args.options.sm_limit)
    EXPECT(int(pretend::last_ctas) <= args.options.sm_limit);
  EXPECT(clean(status));
  if (is_careless) EXPECT(clean(octile_gemm(&args)));

  octile_activation activation = {};
  activation.ungated = generator() % 2;
  const octile_status also_planned = octile_activated_linear_plan(&args, &activation, &plan);
  EXPECT(clean(also_planned));
  if (also_planned == OCTILE_SUCCESS && bounded == OCTILE_SUCCESS)
    EXPECT(plan.workspace_bytes <= args.workspace_bytes);
  EXPECT(clean(octile_activated_linear(&args, &activation)));
  EXPECT(octile_activated_linear(&args, nullptr) == OCTILE_INVALID);
}

void call_layer(bool is_careless) {
  octile_moe_args args = {sizeof args};
  args.tokens = size({1, 4, 300, OCTILE_MOE_CHUNK_TOKENS + 1}, is_careless);
  args.top_k = size({1, 8}, is_careless), args.experts = size({8, 32}, is_careless);
  args.hidden = size({128, 2048}, is_careless), args.inner = size({128, 768}, is_careless);
  context = " layer " + std::to_string(args.tokens) + " " + std::to_string(args.top_k) + " " +
            std::to_string(args.experts) + " " + std::to_string(args.hidden) + " " +
            std::to_string(args.inner);
  const int kind = generator() % 3, down_kind = generator() % 4 ? kind : generator() % 3;
  const Weight gate_up =
      packed(published(kind, args.experts, 2 * uint64_t(args.inner), args.hidden, 1), is_careless);
  const Weight down =
      packed(published(down_kind, args.experts, args.hidden, args.inner, 7), is_careless);
  args.gate_up = gate_up.operand, args.gate_up_format = gate_up.format;
  args.down = down.operand, args.down_format = down.format;
  args.x.data = address(13), args.x.row_stride = args.hidden, args.x.dtype = generator() % 2;
  args.expert_ids = address(14), args.ids_dtype = OCTILE_INT32, args.weights = address(15);
  args.out = {address(16), args.hidden, 0, OCTILE_BFLOAT16, 0};
  args.workspace = address(17);
  args.weights_on_input = generator() % 4 == 0;
  if (generator() % 4 == 0) args.expert_map = address<int32_t>(18), args.all_experts = 256;
  vary(args.options, is_careless);
  if (is_careless && generator() % 4 == 0)
    change_operand(args.x), args.down_kernel = uncast_kernel();

  octile_layer_plan plan = {sizeof plan};
  const octile_status bounded = octile_moe_workspace_bound(&args, &args.workspace_bytes);
  EXPECT(clean(bounded));
  if (!is_careless && generator() % 2) args.tokens = 1 + generator() % args.tokens;
  const octile_status planned = octile_moe_plan(&args, &plan);
  EXPECT(clean(planned));
  if (planned == OCTILE_SUCCESS)
    EXPECT(bounded == OCTILE_SUCCESS && plan.workspace_bytes <= args.workspace_bytes);
  if (plan.launches > kMostLaunches) return;
  const octile_status status = octile_moe(&args);
  EXPECT(is_careless || status == OCTILE_SUCCESS);
  if (status == OCTILE_SUCCESS) EXPECT(pretend::launches == plan.launches);
  EXPECT(clean(status));
}

// Without buffers of their own, the zero points and the row exponents follow the scales.
void check_one_buffer() {
  octile_pack_args args = published(1, 2, 24, 256, 1);
  args.format = {OCTILE_SCALES_BFLOAT16, 64};
  args.weight.zero_point = address<uint8_t>(3), args.row_exponent = nullptr;
  constexpr int kScales = 2 * 2 * 32 * 2;  // matrices, chunks, padded rows and groups
  int64_t data_bytes, scale_bytes;
  Weight weight;
  EXPECT(octile_pack_bytes(&args, &data_bytes, &scale_bytes) == OCTILE_SUCCESS);
  EXPECT(data_bytes == 2 * 24 * 128 && scale_bytes == 3 * kScales + 2 * 32);
  EXPECT(clean(octile_pack(&args, &weight.operand, &weight.format)));
  const auto offset = [&](const void* part) { return uintptr_t(part) - uintptr_t(args.scale); };
  EXPECT(offset(weight.operand.zero_point) == 2 * kScales);
  EXPECT(offset(weight.operand.row_exponent) == 3 * kScales);
  args.row_exponent = address(3);
  EXPECT(octile_pack(&args, &weight.operand, &weight.format) == OCTILE_INVALID);
}

void check_in_place() {
  octile_gemm_args args = valid_gemm(4, 256, 256);
  const Weight b = packed(published(1, 1, args.n, args.k, 10), false);
  args.b = b.operand, args.b_format = b.format;
  args.a.dtype = OCTILE_BFLOAT16, args.out.data = address(1);
  EXPECT(octile_linear(&args) != OCTILE_SUCCESS && pretend::launches == 0);
}

// A build may have left out a format's instances.
bool has_mixed(const char* suffix) {
  for (int64_t i = 0; i < octile_kernel_count(); ++i) {
    const std::string name = octile_kernel_name(i);
    if (name.rfind("mixed", 0) == 0 && name.find(suffix) != name.npos) return true;
  }
  return false;
}

}  // namespace

// Takes the number of rounds.
int main(int, char** arguments) {
  check_one_buffer();
  check_in_place();
  const bool has_instances = has_mixed("_mxfp4") && has_mixed("_int4") && has_mixed("_nvfp4");
  for (int round = std::atoi(arguments[1]); round > 0; --round) {
    const bool is_careless = round % 4 || !has_instances;
    call_linear(is_careless), call_layer(is_careless);
  }
  return report();
}
