// Converts a GEMM's operands to FP8 in the workspace.
#include <utility>

#include "dispatch/gemm.hpp"
#include "dispatch/input.hpp"
#include "problem/cast.hpp"

namespace octile {
namespace {

constexpr int kAlignment = 256;
constexpr int kSectorBytes = 32;  // TMA is slower on rows that start inside a sector
constexpr double kMostFoldedElements = 0x1p40;

// An FP8 operand with a scale for each 1 x 128, at the start of what is left of the workspace.
// Each of `k_groups` takes one more scale a row, and starts that much later (see Fold).
octile_operand allocate(Preparation& preparation, octile_gemm_args& args, int64_t rows, int64_t k,
                        int matrices, int k_groups = 0) {
  const auto take = [&](int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    preparation.workspace_bytes += bytes;
    args.workspace_bytes = larger(args.workspace_bytes, int64_t{0}) - bytes;
    const uintptr_t rest = reinterpret_cast<uintptr_t>(args.workspace) + bytes;
    return std::exchange(args.workspace, reinterpret_cast<void*>(rest));
  };
  const int64_t pitch = round_up(rows, 4), scales = pitch * (ceil_div(k, 128) + k_groups);
  octile_operand to = {};
  to.row_stride = round_up(k, kSectorBytes);
  to.data = take(matrices * rows * to.row_stride);
  to.scale = static_cast<float*>(take(matrices * scales * sizeof(float)));
  to.scale_row_stride = 1;
  to.scale_k_stride = pitch;
  if (matrices > 1) to.batch_stride = rows * to.row_stride, to.scale_batch_stride = scales;
  if (k_groups > 0) to.scale_batch_stride = pitch;
  to.dtype = OCTILE_E4M3;
  to.block_rows = 1;
  return to;
}

void add_cast(Preparation& preparation, octile_gemm_args& args, bool planning) {
  const int64_t m = args.m, k = args.k;
  const void* const workspace = args.workspace;
  const int64_t workspace_bytes = args.workspace_bytes;
  const octile_operand x = std::exchange(args.a, allocate(preparation, args, m, k, 1));
  args.a_format = {};
  if (planning || m * k == 0) return;
  check_workspace(workspace, workspace_bytes, preparation.workspace_bytes, "the cast",
                  "octile_linear");
  octile_cast_args& cast = preparation.cast.emplace(input_cast(x, args.a, m, k));
  cast.stream = args.stream;
  cast::check(cast, true);
  args.options.constant_b = true;  // the cast waits for all earlier work, and does not write b
}

// Follows add_cast. The arguments keep their n, but b then holds only a slab of rows at a time.
void add_widening(Preparation& preparation, octile_gemm_args& args) {
  const int n = args.n, k = args.k, rows = slab_rows(n, k);
  octile_operand to = allocate(preparation, args, rows, k, 1);
  to.scale_k_stride = 0;
  preparation.widening = {args.b, args.b_format, n, k, rows, to};
  args.b = to;
  args.b_format = {};
  args.options.constant_b = false;
}

bool folds_b(const Problem& p, const octile_options& options) {
  if (p.layout != OCTILE_DENSE) return p.layout == OCTILE_K_GROUPED;
  if (const GemmInstance* forced = options.kernel ? find_instance(options.kernel) : nullptr)
    return !kFormats[forced->format].decodes;
  if (p.m >= kFoldFromRows && !options.batch_invariant) return true;
  return std::none_of(gemm_instances().begin(), gemm_instances().end(), [&](const auto& each) {
    return each.format == p.b.format && each.a_dtype == p.a_dtype && !each.takes_uncast &&
           each.family->traits().runs_every_size;
  });
}

void add_folds(Preparation& preparation, octile_gemm_args& args, const Problem& p, bool with_b) {
  const int k = p.is_empty() ? 0 : p.k;
  const int k_groups = p.layout == OCTILE_K_GROUPED && k > 0 ? p.batch : 0;
  const auto fold = [&](octile_operand& operand, octile_format& format, int rows, int matrices) {
    if (!operand.batch_stride && !operand.scale_batch_stride) matrices = smaller(matrices, 1);
    require_support(
        1.0 * matrices * rows * (round_up(k, 2048) + 4.0 * k_groups) <= kMostFoldedElements,
        "an operand to fold has over 2^40 elements, with its padding; split the call");
    octile_operand to = allocate(preparation, args, rows, k, matrices, k_groups);
    if (operand.dtype == OCTILE_E5M2) to.dtype = OCTILE_E5M2;
    if (k > 0)
      preparation.folds.push_back(
          {operand, format, rows, k, matrices, to, nullptr, args.groups, k_groups});
    operand = to;
    format = {};
  };
  if (is_decoded(args.a, args.a_format)) fold(args.a, args.a_format, p.m, p.a_matrices());
  if (is_decoded(args.b, args.b_format) && with_b) {
    fold(args.b, args.b_format, p.n, p.b_matrices());
    args.options.constant_b = false;
  }
}

}  // namespace

Preparation prepare(octile_gemm_args& args, bool casts, const Device& device, bool planning) {
  Preparation preparation;
  if (planning || !args.workspace) args.workspace = nullptr, args.workspace_bytes = 0;
  const Route route = choose_route(args, casts, device, planning);
  if (route == Route::kUncast) return preparation;
  if (casts) add_cast(preparation, args, planning);
  if (route == Route::kWidened) add_widening(preparation, args);
  // A caller's K groups share their scales. Only a fold gives each group its own.
  if (args.layout == OCTILE_K_GROUPED) args.a.scale_batch_stride = args.b.scale_batch_stride = 0;
  if (is_decoded(args.a, args.a_format) || is_decoded(args.b, args.b_format)) {
    const Problem p = check_problem(args, planning);
    add_folds(preparation, args, p, folds_b(p, args.options));
  }
  return preparation;
}

int64_t workspace_bound(octile_gemm_args args, bool casts) {
  Preparation preparation;
  args.workspace = nullptr;
  const Device& device = planning_device();
  if (choose_route(args, casts, device, true) != Route::kCast) {
    const Request uncast = check_request(args, device, true);
    if (may_widen(uncast)) add_cast(preparation, args, true), add_widening(preparation, args);
    // Only a forced instance takes workspace of its own behind a widening.
    const int64_t own = preparation.widening && uncast.kernel ? kWorkspaceLimit : 0;
    return larger(most_cast_bytes(uncast, args.m), preparation.workspace_bytes + own);
  }
  if (casts) add_cast(preparation, args, true);
  Problem p = check_request(args, device, true).problem;
  p.m = larger(p.m, 1);
  add_folds(preparation, args, p, !p.groups_rows());
  return preparation.workspace_bytes + (p.layout == OCTILE_DENSE ? kWorkspaceLimit : 0);
}

}  // namespace octile
