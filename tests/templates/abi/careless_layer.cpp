// Calls the expert layer, routing and combining as careless_caller.cpp does the rest of octile.h,
// and checks the layer's promises about its workspace and about arguments that overlap.
#include <octile.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "careless.hpp"

namespace {

constexpr int64_t kChunk = OCTILE_MOE_CHUNK_TOKENS;
constexpr int kMostLaunches = 20;  // 2^30 tokens take too long

std::string sizes_text(std::initializer_list<int64_t> sizes) {
  std::string text;
  for (int64_t size : sizes) text += " " + std::to_string(size);
  return text;
}

octile_moe_args valid_layer(int64_t tokens, int64_t top_k, int64_t experts, int64_t hidden,
                            int64_t inner) {
  context = " layer" + sizes_text({tokens, top_k, experts, hidden, inner});
  octile_moe_args args = {};
  args.size = sizeof args;
  args.tokens = tokens, args.top_k = top_k, args.experts = experts;
  args.hidden = hidden, args.inner = inner;
  args.x = {address(1), address<float>(2), 0, 0, 0, 0, 0, OCTILE_BFLOAT16, 1};
  args.gate_up = {address(3), address<float>(4), 0, 0, 0, 0, 0, OCTILE_E4M3, 128};
  args.down = {address(5), address<float>(6), 0, 0, 0, 0, 0, OCTILE_E4M3, 128};
  lay_out(args.x, tokens, hidden);
  lay_out(args.gate_up, 2 * uint64_t(inner), hidden);
  lay_out(args.down, hidden, inner);
  args.expert_ids = address(7), args.ids_dtype = OCTILE_INT32;
  args.weights = address(8);
  args.out = {address(9), hidden, 0, OCTILE_BFLOAT16, 0};
  args.workspace = address(10), args.workspace_bytes = int64_t{1} << 44;
  return args;
}

// Chooses among what the interface allows.
void vary(octile_moe_args& args) {
  args.x.dtype = generator() % 5, args.out.dtype = generator() % 3;
  args.ids_dtype = pick({OCTILE_INT32, OCTILE_INT64});
  for (octile_operand* weights : {&args.gate_up, &args.down}) {
    if (generator() % 8 == 0) weights->block_rows = 1;
  }
  if (generator() % 4 == 0) args.expert_map = address<int32_t>(11), args.all_experts = 256;
  if (generator() % 4 == 0) args.gate_up_bias = address(12), args.down_bias = address(13);
  args.weights_on_input = generator() % 8 == 0;
  args.options.batch_invariant = generator() % 8 == 0;
  if (generator() % 8 == 0) args.options.sm_limit = generator() % 20;
  if (generator() % 8 == 0) args.options.splits = generator() % 4;
}

octile_route_args valid_route(int64_t tokens, int64_t top_k, int64_t experts) {
  context = " route" + sizes_text({tokens, top_k, experts});
  octile_route_args args = {};
  args.size = sizeof args;
  args.tokens = tokens, args.top_k = top_k, args.experts = experts;
  args.expert_ids = address(1), args.ids_dtype = OCTILE_INT64;
  args.layout = OCTILE_OFFSETS;
  args.groups = address<int32_t>(2);
  args.rows = address<int64_t>(3), args.row_tokens = address<int64_t>(4);
  return args;
}

octile_combine_args valid_combine(int64_t tokens, int64_t top_k, int64_t cols) {
  context = " combine" + sizes_text({tokens, top_k, cols});
  octile_combine_args args = {};
  args.size = sizeof args;
  args.tokens = tokens, args.top_k = top_k, args.cols = cols;
  args.y = address(1), args.y_rows = 1000, args.y_row_stride = cols;
  args.rows = address<int64_t>(2), args.weights = address(3);
  args.out = {address(4), cols, 0, OCTILE_BFLOAT16, 0};
  return args;
}

octile_layer_plan empty_plan() {
  octile_layer_plan plan = {};
  plan.size = sizeof plan;
  return plan;
}

void call_layer() {
  octile_moe_args args =
      valid_layer(extent(pick({1, 4, 300, kChunk + 1})), extent(pick({1, 8})), extent(32),
                  extent(pick({272, 2048})), extent(pick({112, 192, 768})));
  vary(args);
  args.activation = random_activation();
  if (generator() % 4 == 0) args.options.kernel = random_kernel();
  if (generator() % 8 == 0) args.down_kernel = random_kernel();
  for (const char* name : {args.options.kernel, args.down_kernel}) {
    context += std::string(" ") + (name ? name : "-");
  }
  if (generator() % 2) {
    change_operand(generator() % 3 == 0 ? args.x : generator() % 2 ? args.gate_up : args.down);
  }
  if (generator() % 4 == 0) {
    CHANGE(expert_ids), CHANGE(weights), CHANGE(ids_dtype), CHANGE(weights_dtype);
    CHANGE(expert_map), CHANGE(all_experts), CHANGE(gate_up_bias), CHANGE(down_bias);
    CHANGE(gate_up_bias_dtype), CHANGE(down_bias_dtype), CHANGE(weights_on_input);
    CHANGE(out.data), CHANGE(out.row_stride), CHANGE(out.batch_stride), CHANGE(out.dtype);
    CHANGE(out.accumulate), CHANGE(workspace), CHANGE(workspace_bytes), CHANGE(down_splits);
    change_options(args.options);
  }

  octile_layer_plan plan = empty_plan();
  int64_t bound = 0;
  const octile_status planned = octile_moe_plan(&args, &plan);
  EXPECT(clean(planned));
  const octile_status bounded = octile_moe_workspace_bound(&args, &bound);
  EXPECT(clean(bounded));
  if (planned == OCTILE_SUCCESS) EXPECT(bounded == OCTILE_SUCCESS && plan.workspace_bytes <= bound);
  if (plan.launches > kMostLaunches) return;
  const octile_status status = octile_moe(&args);
  if (status == OCTILE_SUCCESS) EXPECT(pretend::launches == plan.launches);
  EXPECT(clean(status));
}

void call_route() {
  octile_route_args args = valid_route(extent(300), extent(8), extent(64));
  args.layout = pick({OCTILE_OFFSETS, OCTILE_INDICES, OCTILE_MASKED});
  (args.layout == OCTILE_MASKED ? args.capacity : args.alignment) = extent(pick({0, 128}));
  context += sizes_text({args.layout, args.capacity, args.alignment});
  CHANGE(expert_ids), CHANGE(ids_dtype), CHANGE(layout), CHANGE(alignment), CHANGE(capacity);
  CHANGE(groups), CHANGE(rows), CHANGE(row_tokens);
  int64_t rows = 0;
  EXPECT(clean(octile_route_rows(&args, &rows)));
  EXPECT(rows >= 0);
  EXPECT(clean(octile_route(&args)));
}

void call_combine() {
  octile_combine_args args = valid_combine(extent(300), extent(8), extent(520));
  CHANGE(y), CHANGE(y_rows), CHANGE(y_row_stride), CHANGE(rows), CHANGE(weights), CHANGE(y_dtype);
  CHANGE(weights_dtype), CHANGE(out.data), CHANGE(out.row_stride), CHANGE(out.batch_stride);
  CHANGE(out.dtype), CHANGE(out.accumulate);
  EXPECT(clean(octile_combine(&args)));
}

// Loads a rule with random instances and perhaps an extreme word, and runs the layer it was for.
void call_with_rules(const char* path) {
  const octile_moe_args args = valid_layer(pick({2, 300}), 8, 32, 2048, 768);
  const std::string kernel = random_kernel(), tokens = std::to_string(args.tokens);
  const std::string down_kernel = generator() % 2 ? kernel : random_kernel();
  std::vector<std::string> words = {"moe",   "32",   "8", tokens,      "2048", "768",
                                    "1x128", kernel, "1", down_kernel, "2",    "9.5"};
  if (generator() % 2) words[generator() % words.size()] = std::to_string(extreme());
  context = "octile-rules 2\ncard NVIDIA H100 80GB HBM3\nsms 132\n";
  for (const std::string& word : words) context += word + " ";
  std::ofstream(path) << context;
  EXPECT(clean(octile_load_rules(path)));
  const octile_status status = octile_moe(&args);
  EXPECT(clean(status) && status == OCTILE_SUCCESS);
}

void check_structs_and_pointers() {
  const octile_moe_args layer = valid_layer(300, 8, 32, 2048, 768);
  const octile_route_args route = valid_route(300, 8, 32);
  octile_layer_plan plan = empty_plan();
  int64_t number;
  check_sizes("moe", layer, octile_moe);
  check_sizes("moe", layer, [&](octile_moe_args* args) { return octile_moe_plan(args, &plan); });
  check_sizes("moe", layer,
              [&](octile_moe_args* args) { return octile_moe_workspace_bound(args, &number); });
  check_sizes("plan", plan, [&](octile_layer_plan* out) { return octile_moe_plan(&layer, out); });
  check_sizes("route", route, octile_route);
  check_sizes("route", route,
              [&](octile_route_args* args) { return octile_route_rows(args, &number); });
  check_sizes("combine", valid_combine(300, 8, 512), octile_combine);
  EXPECT(octile_moe_workspace_bound(&layer, nullptr) == OCTILE_INVALID);
  EXPECT(octile_route_rows(&route, nullptr) == OCTILE_INVALID);
}

// A workspace sized once serves fewer tokens too, on the whole card and on a part of it.
void check_workspace_bound() {
  const int64_t most = pick({7, 100, 5000, kChunk, 3 * kChunk + 5});
  octile_moe_args args = valid_layer(most, pick({1, 2, 8}), pick({1, 8, 256}),
                                     pick({16, 272, 7168}), pick({16, 192, 2048, 14336}));
  vary(args);
  args.options.splits = 0;
  EXPECT(octile_moe_workspace_bound(&args, &args.workspace_bytes) == OCTILE_SUCCESS);
  static pretend::Slice slice = {16, 2, 1};
  for (int64_t tokens = most; tokens >= 0; tokens -= 1 + generator() % (tokens / 2 + 1)) {
    args.tokens = tokens;
    args.stream = generator() % 4 ? nullptr : &slice;
    const octile_status status = octile_moe(&args);  // refuses a workspace that is too small
    EXPECT(clean(status) && status == OCTILE_SUCCESS);
  }
}

bool is_refused(octile_status status, const std::string& message) {
  return clean(status) && status == OCTILE_INVALID &&
         !std::string(octile_last_error()).find(message);
}

bool succeeds(octile_status status) { return clean(status) && status == OCTILE_SUCCESS; }

template <class T = void>
T* moved(const void* address, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

void check_layer_overlaps(int64_t tokens) {
  constexpr int64_t kHidden = 2048, kRowBytes = 2 * kHidden;
  octile_moe_args args = valid_layer(tokens, 8, 32, kHidden, 768);
  octile_layer_plan plan = empty_plan();
  EXPECT(octile_moe_plan(&args, &plan) == OCTILE_SUCCESS);
  const int64_t bytes = tokens * kRowBytes;
  const auto with_out = [&](const void* near, int64_t offset) {
    octile_moe_args changed = args;
    changed.out.data = moved(near, offset);
    return octile_moe(&changed);
  };
  for (int64_t offset : {-bytes, int64_t{0}, bytes})
    EXPECT(succeeds(with_out(args.x.data, offset)));
  for (int64_t offset : {2 - bytes, int64_t{2}, bytes - 2}) {
    EXPECT(is_refused(with_out(args.x.data, offset), "out overlaps x "));
  }
  for (int64_t offset : {2 - bytes, int64_t{0}, plan.workspace_bytes - 2}) {
    EXPECT(is_refused(with_out(args.workspace, offset), "out overlaps workspace "));
  }
  EXPECT(succeeds(with_out(args.workspace, -bytes)));
  EXPECT(succeeds(with_out(args.workspace, plan.workspace_bytes)));

  args.out.dtype = OCTILE_FLOAT32;
  EXPECT(is_refused(with_out(args.x.data, 0), "out overlaps x "));
  args.out.dtype = OCTILE_BFLOAT16;
  args.out.row_stride = 2 * kHidden;
  if (tokens > 1) EXPECT(is_refused(with_out(args.x.data, 0), "out overlaps x "));
  args.x.row_stride = 2 * kHidden;  // now they are the halves of one buffer's rows
  EXPECT(succeeds(with_out(args.x.data, kRowBytes)));
  EXPECT(is_refused(with_out(args.x.data, kRowBytes - 2), "out overlaps x "));

  args.x.dtype = OCTILE_E4M3;
  args.expert_map = address<int32_t>(11), args.all_experts = 64;
  args.gate_up_bias = address(12), args.down_bias = address(13);
  const std::pair<std::string, const void*> inputs[] = {{"x", args.x.data},
                                                        {"x.scale", args.x.scale},
                                                        {"gate_up", args.gate_up.data},
                                                        {"gate_up.scale", args.gate_up.scale},
                                                        {"down", args.down.data},
                                                        {"down.scale", args.down.scale},
                                                        {"expert_ids", args.expert_ids},
                                                        {"weights", args.weights},
                                                        {"expert_map", args.expert_map},
                                                        {"gate_up_bias", args.gate_up_bias},
                                                        {"down_bias", args.down_bias}};
  for (const auto& [name, data] : inputs) {
    EXPECT(is_refused(with_out(data, 0), "out overlaps " + name + " "));
    octile_moe_args changed = args;
    changed.workspace = moved(data, -16);
    EXPECT(is_refused(octile_moe(&changed), "workspace overlaps " + name + " "));
  }
}

void call_router() {
  octile_select_experts_args args = {sizeof args, extent(pick({1, 16, 300, 5000})), extent(8),
                                     extent(256), extent(2048)};
  context = " router of " + std::to_string(args.tokens) + "x" + std::to_string(args.experts) + "x" +
            std::to_string(args.hidden);
  args.x = address(1), args.router = address(2);
  args.expert_ids = address<int32_t>(3), args.weights = address<float>(4);
  args.workspace = address(5), args.workspace_bytes = INT64_MAX;
  args.x_row_stride = args.router_row_stride = args.hidden;
  args.residual_row_stride = args.normed_row_stride = args.hidden;
  args.x_dtype = pick({0, 0, 1, 2}), args.router_dtype = pick({0, 0, 1, 2});
  if (generator() % 2) args.norm_weight = address(6), args.normed = address(7);
  if (generator() % 4 == 0) args.groups = 8, args.top_groups = 4;
  if (generator() % 8 == 0) args.kernel = random_kernel();
  CHANGE(x), CHANGE(x_row_stride), CHANGE(router_dtype), CHANGE(bias), CHANGE(bias_dtype);
  CHANGE(scoring), CHANGE(groups), CHANGE(top_groups), CHANGE(batch_invariant), CHANGE(is_padding);
  CHANGE(residual), CHANGE(norm_weight_dtype), CHANGE(workspace_bytes);
  octile_plan plan = {sizeof plan};
  int64_t bound = 0;
  EXPECT(clean(octile_select_experts_plan(&args, &plan)));
  EXPECT(clean(octile_select_experts_workspace_bound(&args, &bound)));
  EXPECT(plan.workspace_bytes <= bound);
  EXPECT(clean(octile_select_experts(&args)));
}

void check_routing_overlaps() {
  octile_route_args route = valid_route(300, 8, 32);
  route.row_tokens = route.rows + 300 * 8;
  EXPECT(succeeds(octile_route(&route)));
  --route.row_tokens;
  EXPECT(is_refused(octile_route(&route), "row_tokens overlaps rows "));
  route.rows = moved<int64_t>(route.expert_ids, 0);
  EXPECT(is_refused(octile_route(&route), "rows overlaps expert_ids "));

  octile_combine_args combine = valid_combine(300, 8, 512);
  combine.out.data = moved(combine.y, combine.y_rows * 512 * 2);
  EXPECT(succeeds(octile_combine(&combine)));
  combine.out.data = moved(combine.out.data, -2);
  EXPECT(is_refused(octile_combine(&combine), "out overlaps y "));
}

}  // namespace

// Takes the number of rounds, and a file to write rules into.
int main(int, char** arguments) {
  const int rounds = std::atoi(arguments[1]);
  check_structs_and_pointers();
  for (int64_t tokens : {int64_t{1}, int64_t{300}, kChunk + 1}) check_layer_overlaps(tokens);
  check_routing_overlaps();
  for (int round = 0; round < rounds / 20; ++round) call_with_rules(arguments[2]);
  EXPECT(octile_load_rules(nullptr) == OCTILE_SUCCESS);
  for (int round = 0; round < rounds / 200; ++round) check_workspace_bound();
  for (int round = 0; round < rounds; ++round)
    call_layer(), call_route(), call_combine(), call_router();
  return report();
}
