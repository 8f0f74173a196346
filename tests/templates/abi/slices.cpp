// Plans and launches on green contexts' streams and on a MIG slice of the pretend card.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

#include "calls.hpp"
#include "pretend_card.hpp"

namespace {

using pretend::Slice;

octile_plan plan_of(const octile_gemm_args& args) {
  octile_plan plan = {};
  plan.size = sizeof plan;
  EXPECT(octile_gemm_plan(&args, &plan) == OCTILE_SUCCESS);
  return plan;
}

bool is_measured(const octile_plan& plan) { return std::strncmp(plan.rule, "measured", 8) == 0; }

template <class Visit>
void for_each_shape(Visit visit) {
  for (int m : {1, 16, 128, 1000, 4096}) {
    for (auto [n, k] : {std::pair{576, 7168}, {2112, 7168}, {7168, 2048}, {128, 16384}}) {
      context = " " + std::to_string(m) + "x" + std::to_string(n) + "x" + std::to_string(k);
      visit(valid_gemm(m, n, k));
    }
  }
}

unsigned masked_cast_ctas(void* stream) {
  octile_cast_args args = valid_cast(1 << 20, 512);
  args.op = OCTILE_SILU_MUL_QUANTIZE;
  args.x.row_stride = 1024, args.x.col_stride = 1;
  args.data.row_stride = 512, args.data.col_stride = 1;
  args.counts = address<int32_t>(7);
  args.stream = stream;
  EXPECT(octile_cast(&args) == OCTILE_SUCCESS);
  return pretend::last_ctas;
}

// The pretend card refuses a cluster that is too large for the slice.
void check_fit(const Slice& slice, void* stream, unsigned whole_cast_ctas) {
  constexpr unsigned kMostCtasPerSm = 4;
  for_each_shape([&](octile_gemm_args args) {
    args.stream = stream;
    for (int schedule = OCTILE_SCHEDULE_AUTO; schedule <= OCTILE_STREAM_K; ++schedule) {
      args.options.schedule = schedule;
      const octile_plan plan = plan_of(args);
      EXPECT(!is_measured(plan));
      args.workspace_bytes = plan.workspace_bytes;
      EXPECT(octile_gemm(&args) == OCTILE_SUCCESS);
      const bool persistent = plan.schedule != OCTILE_SPLIT_K && !std::strstr(plan.kernel, "gemv");
      if (persistent) EXPECT(pretend::last_ctas <= kMostCtasPerSm * slice.sms);
    }
    // As if it was sized for another stream.
    args.options.schedule = OCTILE_SCHEDULE_AUTO;
    args.workspace = nullptr, args.workspace_bytes = 0;
    args.a.scale_row_stride = args.k / 128, args.a.scale_k_stride = 1;
    EXPECT(octile_gemm(&args) == OCTILE_SUCCESS);
  });
  octile_gemm_args args = valid_gemm(16, 576, 7168);
  args.stream = stream;
  args.options.splits = slice.max_cluster;
  EXPECT(octile_gemm(&args) == OCTILE_SUCCESS);
  ++args.options.splits;
  if (octile_gemm(&args) == OCTILE_SUCCESS) {  // the baseline splits K without a cluster
    EXPECT(std::strncmp(plan_of(args).kernel, "collective", 10) == 0);
  }
  --args.options.splits;
  args.options.kernel = plan_of(args).kernel;
  ++args.options.splits;
  EXPECT(octile_gemm(&args) == OCTILE_UNSUPPORTED);
  EXPECT(std::strstr(octile_last_error(), "cluster"));
  EXPECT(masked_cast_ctas(stream) < whole_cast_ctas);
}

void check_green_contexts(unsigned whole_cast_ctas) {
  // One address for all of them: the driver reuses the handles of destroyed contexts.
  Slice slice = {};
  for (auto [sms, max_cluster] : {std::pair{16, 8}, {16, 2}, {2, 2}, {8, 1}, {64, 8}, {12, 4}}) {
    slice = {sms, max_cluster, slice.id + 16};
    const int queries = pretend::cluster_queries;
    check_fit(slice, &slice, whole_cast_ctas);
    if (pretend::driver_version >= 12090) EXPECT(pretend::cluster_queries == queries + 1);
  }
  pretend::current_context = &slice;
  for (cudaStream_t stream : {cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread}) {
    check_fit(slice, stream, whole_cast_ctas);
  }
  pretend::current_context = nullptr;
}

std::string whole_card_plans() {
  std::string plans;
  for_each_shape([&](const octile_gemm_args& args) {
    const octile_plan plan = plan_of(args);
    EXPECT(octile_gemm(&args) == OCTILE_SUCCESS);
    plans += plan.kernel + (" " + std::to_string(pretend::last_ctas) + " ") + plan.rule + "\n";
  });
  return plans;
}

}  // namespace

// Takes the driver's CUDA version.
int main(int, char** arguments) {
  pretend::driver_version = std::atoi(arguments[1]);
  const std::string plans = whole_card_plans();
  const unsigned whole_cast_ctas = masked_cast_ctas(nullptr);
  EXPECT(plans.find("measured") != plans.npos);
  EXPECT(pretend::cluster_queries == 0);

  if (pretend::driver_version >= 12040) check_green_contexts(whole_cast_ctas);
  pretend::device = pretend::kMigDevice;
  check_fit(pretend::kMigSlice, nullptr, whole_cast_ctas);
  pretend::device = 0;

  EXPECT(whole_card_plans() == plans);
  EXPECT(pretend::refusals == 0);
  return failures > 0;
}
