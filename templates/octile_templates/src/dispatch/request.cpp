#include "dispatch/request.hpp"

#include <string_view>
#include <unordered_map>

#include "host/error.hpp"

namespace octile {
namespace {

int32_t checked_option(int32_t value, int32_t most, const char* name) {
  require(value >= 0 && value <= most, name, " is ", value,
          "; it must lie between 0 (the default) and ", most);
  return value;
}

const GemmInstance* checked_kernel(const char* kernel, const char* name) {
  if (!kernel) return nullptr;
  const GemmInstance* instance = find_instance(kernel);
  require_support(instance, name, " is '", kernel,
                  "', which is no GEMM instance of this library; pick a name from its list of "
                  "kernels, or build it with the generator's --only '*' --only NAME");
  return instance;
}

}  // namespace

const GemmInstance* find_instance(const char* name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const GemmInstance*> map;
    for (const GemmInstance& instance : gemm_instances()) map[instance.name] = &instance;
    return map;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

const LayerInstance* find_layer_instance(const char* name) {
  for (const LayerInstance& instance : layer_instances()) {
    if (std::string_view(instance.name) == name) return &instance;
  }
  return nullptr;
}

Request check_options(const octile_options& options, const Device& device) {
  Request r = {};
  r.device = device.ordinal;
  r.max_cluster = device.max_cluster;
  const int limit = checked_option(options.sm_limit, INT32_MAX, "options.sm_limit");
  r.problem.limits_sms = limit > 0 && limit < device.sm_count;
  r.sm_count = r.problem.limits_sms ? limit : device.sm_count;
  r.schedule = checked_option(options.schedule, OCTILE_STREAM_K, "options.schedule");
  r.splits = checked_option(options.splits, kMaxSetting, "options.splits");
  r.raster = checked_option(options.raster, OCTILE_ALONG_N, "options.raster");
  r.swizzle = checked_option(options.swizzle, kMaxSetting, "options.swizzle");
  checked_option(options.pdl, OCTILE_OFF, "options.pdl");
  r.batch_invariant = options.batch_invariant != 0;
  r.cast_input = checked_option(options.cast_input, OCTILE_OFF, "options.cast_input");
  require(options.reserved == 0, "options.reserved is ", options.reserved, "; leave it 0");

  if (r.schedule == OCTILE_SCHEDULE_AUTO && r.splits > 0) {
    r.schedule = r.splits > 1 ? OCTILE_SPLIT_K : OCTILE_DATA_PARALLEL;
  }
  require(r.schedule != OCTILE_DATA_PARALLEL || r.splits <= 1, "options.splits is ", r.splits,
          ", but data_parallel doesn't split K; drop splits or choose split_k");
  if (r.batch_invariant) {
    require(r.schedule != OCTILE_STREAM_K,
            "options.schedule is stream_k, which splits K by the problem's size and so can't be "
            "batch_invariant; drop one of the two");
    require(r.schedule != OCTILE_SPLIT_K || r.splits > 0,
            "options.splits is unset, so split_k would choose it by m and can't be "
            "batch_invariant; set splits");
    if (r.schedule == OCTILE_SCHEDULE_AUTO) r.schedule = OCTILE_DATA_PARALLEL;
  }
  r.kernel = checked_kernel(options.kernel, "options.kernel");
  return r;
}

Request with_problem(Request options, Problem problem) {
  problem.limits_sms = options.problem.limits_sms;
  options.problem = problem;
  return options;
}

Request check_request(const octile_gemm_args& args, const Device& device, bool planning) {
  const Problem problem = check_problem(args, planning);
  return with_problem(check_options(args.options, device), problem);
}

MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning) {
  MoeRequest r = {};
  r.problem = check_moe(args, planning);
  octile_options gate_up = args.options, down = args.options;
  down.kernel = args.down_kernel;
  down.splits = checked_option(args.down_splits, kMaxSetting, "down_splits");
  down.schedule = down.raster = down.swizzle = 0;
  for (octile_options* options : {&gate_up, &down}) {
    const LayerInstance* instance =
        options->kernel ? find_layer_instance(options->kernel) : nullptr;
    if (!instance) continue;
    r.layer_kernel = instance;
    options->kernel = nullptr;
  }
  checked_kernel(down.kernel, "down_kernel");
  // The plan of a whole-layer instance reports one split, which may be passed back.
  if (r.layer_kernel && gate_up.splits == 1) gate_up.splits = 0;
  if (r.layer_kernel && down.splits == 1) down.splits = 0;
  r.gate_up = check_options(gate_up, device);
  r.down = check_options(down, device);
  return r;
}

}  // namespace octile
