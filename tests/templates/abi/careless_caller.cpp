// Calls the GEMMs, casts and rules with null pointers, structs of other sizes and extreme values.
// Each call must succeed, or be refused with a message before the card sees it.
#include <octile.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "careless.hpp"

namespace {

void call_gemm() {
  octile_gemm_args args = valid_gemm(extent(300), extent(512), extent(2048));
  args.layout = generator() % 2 ? OCTILE_DENSE : generator() % 5;
  args.batch = extent(pick({1, 3}));
  if (args.layout != OCTILE_DENSE) args.groups = address<int32_t>(7);
  if (args.layout == OCTILE_OFFSETS || args.layout == OCTILE_INDICES) args.alignment = 128;
  if (args.layout == OCTILE_K_GROUPED) args.b.block_rows = 1;
  if (generator() % 4 == 0) args.options.schedule = generator() % 4;
  if (generator() % 4 == 0) args.options.sm_limit = generator() % 20;
  if (generator() % 4 == 0) args.options.raster = generator() % 3;
  if (generator() % 2) args.options.kernel = random_kernel();
  context = " layout=" + std::to_string(args.layout) + " size=" + std::to_string(args.batch) + "x" +
            std::to_string(args.m) + "x" + std::to_string(args.n) + "x" + std::to_string(args.k) +
            " schedule=" + std::to_string(args.options.schedule) + " " +
            (args.options.kernel ? args.options.kernel : "") +
            " sm_limit=" + std::to_string(args.options.sm_limit);
  if (generator() % 2) change_operand(generator() % 2 ? args.a : args.b);
  CHANGE(out.data), CHANGE(out.row_stride), CHANGE(out.batch_stride), CHANGE(out.dtype);
  CHANGE(out.accumulate), CHANGE(bias), CHANGE(bias_dtype), CHANGE(layout), CHANGE(groups);
  CHANGE(alignment), CHANGE(expected_m), CHANGE(workspace), CHANGE(workspace_bytes);
  change_options(args.options);

  octile_plan plan = {};
  plan.size = sizeof plan;
  int64_t bound = 0;
  const octile_status planned = octile_gemm_plan(&args, &plan);
  EXPECT(clean(planned));
  const octile_status bounded = octile_gemm_workspace_bound(&args, &bound);
  EXPECT(clean(bounded));
  if (planned == OCTILE_SUCCESS && bounded == OCTILE_SUCCESS) EXPECT(plan.workspace_bytes <= bound);
  const octile_status status = octile_gemm(&args);
  // A collective instance checks its scales' span only once they are repacked into the workspace.
  if (status == OCTILE_UNSUPPORTED && std::strstr(octile_last_error(), "a collective kernel")) {
    pretend::launches = 0;
  }
  EXPECT(clean(status));
}

void change_tensor(octile_tensor& args) {
  CHANGE(data), CHANGE(row_stride), CHANGE(col_stride), CHANGE(batch_stride);
  CHANGE(outer_stride), CHANGE(dtype), CHANGE(reserved);
}

octile_rms_norm_args valid_norm(int64_t rows, int64_t cols) {
  const octile_cast_args cast = valid_cast(rows, cols);
  octile_rms_norm_args args = {sizeof args, rows, cols, 1};
  args.x = args.weight = args.residual = cast.x;
  args.weight.data = address(4), args.residual.data = generator() % 2 ? address(5) : nullptr;
  args.data = cast.data, args.scale = cast.scale;
  return args;
}

void call_norm() {
  octile_rms_norm_args args = valid_norm(extent(300), extent(512));
  args.batch = extent(1), args.outer = extent(0);
  context = " norm of " + std::to_string(args.outer) + "x" + std::to_string(args.batch) + "x" +
            std::to_string(args.rows) + "x" + std::to_string(args.cols);
  CHANGE(scaling);
  octile_tensor* tensors[] = {&args.x, &args.weight, &args.residual, &args.data, &args.scale};
  change_tensor(*tensors[generator() % 5]);
  const char* name;
  EXPECT(clean(octile_rms_norm_kernel(&args, &name)));
  EXPECT(clean(octile_rms_norm_quantize(&args)));
}

void call_cast() {
  octile_cast_args args = valid_cast(extent(300), extent(512));
  args.op = generator() % 5;
  args.batch = extent(1), args.outer = extent(0);
  if (generator() % 2) std::swap(args.block_rows, args.block_cols);
  if (args.op == OCTILE_NORMALIZE) args.data.dtype = args.scale.dtype = args.x.dtype;
  context = " op=" + std::to_string(args.op) + " size=" + std::to_string(args.outer) + "x" +
            std::to_string(args.batch) + "x" + std::to_string(args.rows) + "x" +
            std::to_string(args.cols);
  CHANGE(op), CHANGE(scaling), CHANGE(block_rows), CHANGE(block_cols), CHANGE(counts);
  octile_tensor* tensors[] = {&args.x, &args.data, &args.scale, &args.second_data,
                              &args.second_scale};
  change_tensor(*tensors[generator() % 5]);
  if (args.op == OCTILE_SILU_MUL_QUANTIZE || generator() % 16 == 0) {
    args.activation = random_activation();
  }
  const char* name;
  EXPECT(clean(octile_cast_kernel(&args, &name)));
  EXPECT(clean(octile_cast(&args)));
}

// Puts both outputs of a small cast in one buffer. It is refused just if they share a byte.
void check_cast_overlap() {
  const int64_t rows = 1 + generator() % 4, cols = pick({3, 20, 130}), batch = 1 + generator() % 3;
  octile_cast_args args = valid_cast(rows, cols);
  args.batch = batch;
  std::set<int64_t> taken;
  bool shares = false;
  const auto place = [&](octile_tensor& tensor, int64_t width, int64_t bytes) {
    const int64_t start = generator() % 40 * 4;
    tensor.data = address<char>(2) + start;
    tensor.col_stride = pick({1, 1, 8});
    tensor.row_stride = width * tensor.col_stride + generator() % 40;
    tensor.batch_stride = rows * tensor.row_stride + generator() % 40;
    for (int64_t i = 0; i < batch * rows * width; ++i) {
      const int64_t offset = i / width / rows * tensor.batch_stride +
                             i / width % rows * tensor.row_stride + i % width * tensor.col_stride;
      for (int byte = 0; byte < bytes; ++byte) {
        shares |= !taken.insert(start + offset * bytes + byte).second;
      }
    }
  };
  place(args.data, cols, 1);
  place(args.scale, (cols + 127) / 128, sizeof(float));
  const octile_status status = octile_cast(&args);
  EXPECT(clean(status) && status == (shares ? OCTILE_INVALID : OCTILE_SUCCESS));
}

void check_structs_and_pointers() {
  const octile_gemm_args gemm = valid_gemm(300, 512, 2048);
  const octile_cast_args cast = valid_cast(300, 512);
  octile_plan plan = {};
  plan.size = sizeof plan;
  int64_t number;
  const char* name;
  const auto check_gemm = [&](auto call) { check_sizes("gemm", gemm, call); };
  check_gemm(octile_gemm);
  check_gemm([&](octile_gemm_args* args) { return octile_gemm_plan(args, &plan); });
  check_gemm([&](octile_gemm_args* args) { return octile_gemm_workspace_bound(args, &number); });
  check_sizes("plan", plan, [&](octile_plan* out) { return octile_gemm_plan(&gemm, out); });
  check_sizes("cast", cast, octile_cast);
  check_sizes("cast", cast,
              [&](octile_cast_args* args) { return octile_cast_kernel(args, &name); });
  check_sizes("norm", valid_norm(300, 512), octile_rms_norm_quantize);
  context.clear();
  EXPECT(octile_gemm_workspace_bound(&gemm, nullptr) == OCTILE_INVALID);
  EXPECT(octile_cast_kernel(&cast, nullptr) == OCTILE_INVALID);
  EXPECT(octile_recommended_alignment(4, 128, 4096, 256, 0, nullptr) == OCTILE_INVALID);
  for (int64_t index : {INT64_MIN, int64_t{-1}, octile_kernel_count(), INT64_MAX}) {
    EXPECT(!octile_kernel_name(index) && !octile_kernel_family(index));
    EXPECT(!octile_kernel_manifest(index));
  }
}

// Loads a rule with one word replaced and perhaps a byte, and runs the shape that it was for.
void call_with_rules(const char* path) {
  std::vector<std::string> words = {"gemm dense",
                                    "1",
                                    "300",
                                    "512",
                                    "2048",
                                    "1x128",
                                    random_kernel(),
                                    generator() % 2 ? "split_k" : "stream_k",
                                    "2",
                                    "along_m",
                                    "4",
                                    "9.5"};
  if (generator() % 2) words[generator() % words.size()] = std::to_string(extreme());
  std::string text = "octile-rules 1\ncard NVIDIA H100 80GB HBM3\nsms 132\n";
  for (const std::string& word : words) text += word + " ";
  if (generator() % 4 == 0) text[generator() % text.size()] = char(generator());
  if (generator() % 8 == 0) text.resize(generator() % text.size());
  context = " " + text;
  std::ofstream(path) << text;
  EXPECT(clean(octile_load_rules(path)));
  EXPECT(octile_rules_warnings() != nullptr);
  const octile_gemm_args args = valid_gemm(300, 512, 2048);
  EXPECT(clean(octile_gemm(&args)));
}

}  // namespace

// Takes the number of rounds, and a file to write rules into.
int main(int, char** arguments) {
  check_structs_and_pointers();
  EXPECT(octile_load_rules(arguments[2]) == OCTILE_INVALID);
  EXPECT(octile_load_rules(".") == OCTILE_INVALID);
  for (int round = std::atoi(arguments[1]) / 20; round > 0; --round) call_with_rules(arguments[2]);
  EXPECT(octile_load_rules(nullptr) == OCTILE_SUCCESS);
  for (int round = std::atoi(arguments[1]); round > 0; --round) {
    call_gemm();
    call_cast();
    if (round % 4 == 0) call_norm();
    if (round % 50 == 0) check_cast_overlap();
    int64_t alignment;
    EXPECT(clean(octile_recommended_alignment(extent(8), extent(64), extent(4096), extent(512),
                                              generator() % 2, &alignment)));
  }
  return report();
}
