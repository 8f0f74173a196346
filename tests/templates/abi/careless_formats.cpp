// Packs and multiplies operands in every format, with extreme values. Each call must succeed, or be
// refused with a message before the card sees it.
#include <octile.h>

#include <cstdlib>
#include <string>

#include "careless.hpp"

namespace {

// Makes `operand` a valid one in some format, which it returns.
octile_format draw_format(octile_operand& operand, int64_t rows, int64_t k, bool is_weight) {
  if (generator() % 3 == 0) {
    operand.block_rows = 1;
    if (generator() % 2) operand.scale_row_stride = generator() % 2, operand.scale_k_stride = 0;
    return {int32_t(generator() % 4)};
  }
  operand.block_rows = pick({1, 1, 32});
  operand.scale_row_stride = (uint64_t(k) + 31) / 32, operand.scale_k_stride = 1;
  operand.scale_batch_stride = uint64_t(rows) * operand.scale_row_stride;
  if (is_weight && generator() % 2) operand.dtype = OCTILE_E2M1;
  return {OCTILE_SCALES_E8M0, 32};
}

void change_format(octile_format& args) {
  CHANGE(scale_type), CHANGE(block_cols), CHANGE(scale_block_stride);
}

octile_pack_args valid_pack(const octile_gemm_args& gemm) {
  octile_pack_args args = {sizeof args, gemm.n, gemm.k, gemm.batch, gemm.b, gemm.b_format};
  args.keep_blocks = generator() % 2;
  args.data = address(8), args.scale = address(9);
  return args;
}

void pack(octile_gemm_args& gemm) {
  octile_pack_args args = valid_pack(gemm);
  if (generator() % 2) change_operand(args.weight), change_format(args.format);
  CHANGE(data), CHANGE(scale), CHANGE(worst_error), CHANGE(keep_blocks), CHANGE(reserved);
  int64_t data_bytes = 0, scale_bytes = 0;
  EXPECT(clean(octile_pack_bytes(&args, &data_bytes, &scale_bytes)));
  EXPECT(data_bytes >= 0 && scale_bytes >= 0);
  EXPECT(clean(octile_pack(&args, &gemm.b, &gemm.b_format)));
}

void multiply() {
  octile_gemm_args args = valid_gemm(extent(pick({8, 1000})), extent(512), extent(2048));
  args.layout = generator() % 2 ? OCTILE_DENSE : generator() % 5;
  args.batch = extent(pick({1, 3}));
  if (args.layout != OCTILE_DENSE) args.groups = address<int32_t>(7), args.alignment = 128;
  args.a_format = draw_format(args.a, args.m, args.k, false);
  args.b_format = draw_format(args.b, args.n, args.k, true);
  context = " layout=" + std::to_string(args.layout) + " size=" + std::to_string(args.batch) + "x" +
            std::to_string(args.m) + "x" + std::to_string(args.n) + "x" + std::to_string(args.k);
  if (generator() % 2) pack(args);
  if (generator() % 2) change_operand(generator() % 2 ? args.a : args.b);
  if (generator() % 2) change_format(generator() % 2 ? args.a_format : args.b_format);
  CHANGE(workspace), CHANGE(workspace_bytes);

  octile_plan plan = {sizeof plan};
  int64_t bound = 0;
  const octile_status planned = octile_gemm_plan(&args, &plan);
  EXPECT(clean(planned));
  const octile_status bounded = octile_gemm_workspace_bound(&args, &bound);
  EXPECT(clean(bounded));
  if (planned == OCTILE_SUCCESS && bounded == OCTILE_SUCCESS) EXPECT(plan.workspace_bytes <= bound);
  EXPECT(clean(octile_gemm(&args)));
}

// MXFP8 gets one scale a row only if the caller can check the change. One size serves both forms.
void check_mxfp8_forms() {
  octile_pack_args args = valid_pack(valid_gemm(300, 512, 2048));
  args.weight.block_rows = 1, args.format = {OCTILE_SCALES_E8M0, 32};
  for (const bool checks : {false, true}) {
    for (const bool keeps : {false, true}) {
      args.worst_error = checks ? address<float>(10) : nullptr, args.keep_blocks = keeps;
      int64_t data_bytes, scale_bytes;
      octile_operand packed;
      octile_format format;
      EXPECT(octile_pack_bytes(&args, &data_bytes, &scale_bytes) == OCTILE_SUCCESS);
      EXPECT(scale_bytes == 512 * 16 * sizeof(float));
      EXPECT(octile_pack(&args, &packed, &format) == OCTILE_SUCCESS);
      EXPECT(packed.scale_k_stride == (checks && !keeps ? 0 : 512));
    }
  }
}

void check_structs_and_pointers() {
  const octile_pack_args args = valid_pack(valid_gemm(300, 512, 2048));
  octile_operand packed;
  octile_format format;
  int64_t bytes;
  check_sizes("pack", args,
              [&](octile_pack_args* given) { return octile_pack(given, &packed, &format); });
  check_sizes("pack", args,
              [&](octile_pack_args* given) { return octile_pack_bytes(given, &bytes, &bytes); });
  EXPECT(octile_pack(&args, nullptr, &format) == OCTILE_INVALID);
  EXPECT(octile_pack_bytes(&args, &bytes, nullptr) == OCTILE_INVALID);
}

}  // namespace

// Takes the number of rounds.
int main(int, char** arguments) {
  check_mxfp8_forms();
  check_structs_and_pointers();
  for (int round = std::atoi(arguments[1]); round > 0; --round) multiply();
  return report();
}
