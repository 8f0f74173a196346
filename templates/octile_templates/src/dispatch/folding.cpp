#include "dispatch/folding.hpp"

#include <algorithm>

#include "dispatch/request.hpp"
#include "host/error.hpp"

namespace octile {
namespace {

constexpr int kAlignment = 256;
constexpr double kMostFoldedElements = 0x1p40;

bool folds_b(const Problem& p, const octile_options& options) {
  if (p.layout != OCTILE_DENSE) return p.layout == OCTILE_K_GROUPED;
  if (const GemmInstance* forced = options.kernel ? find_instance(options.kernel) : nullptr)
    return !kFormats[forced->format].decodes;
  const auto fits = [&](const GemmInstance& each) {
    return each.family->traits().runs_every_size && each.format == p.b.format &&
           each.a_dtype == p.a_dtype;
  };
  const bool can_decode = std::any_of(gemm_instances().begin(), gemm_instances().end(), fits);
  return !can_decode || (p.m >= kFoldFromRows && !options.batch_invariant);
}

// Adds the fold of one operand, and makes the operand its result.
void add_fold(Folding& folding, octile_operand& operand, octile_format& format, int rows, int k,
              int matrices, void* workspace) {
  if (operand.batch_stride == 0 && operand.scale_batch_stride == 0) matrices = smaller(matrices, 1);
  if (1.0 * matrices * rows * round_up(k, 2048) > kMostFoldedElements) {
    fail(OCTILE_UNSUPPORTED,
         "an operand to fold has over 2^40 elements, with its padding; split the call");
  }
  const auto take = [&](int64_t bytes) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(workspace) + folding.workspace_bytes;
    folding.workspace_bytes += round_up(bytes, kAlignment);
    return reinterpret_cast<void*>(address);
  };
  const int64_t pitch = round_up(rows, 4), elements = int64_t{rows} * k,
                scales = pitch * ceil_div(k, 128);
  octile_operand to = {};
  to.data = take(matrices * elements);
  to.scale = static_cast<float*>(take(matrices * scales * sizeof(float)));
  to.row_stride = k;
  to.scale_row_stride = 1;
  to.scale_k_stride = pitch;
  if (matrices > 1) to.batch_stride = elements, to.scale_batch_stride = scales;
  to.dtype = operand.dtype == OCTILE_E5M2 ? OCTILE_E5M2 : OCTILE_E4M3;
  to.block_rows = 1;
  if (matrices * elements > 0)
    folding.folds.push_back({operand, format, rows, k, matrices, to, nullptr});
  operand = to;
  format = {};
}

Folding fold(octile_gemm_args& args, const Problem& p, bool with_b) {
  Folding folding;
  const int k = p.is_empty() ? 0 : p.k;
  if (is_decoded(args.a, args.a_format))
    add_fold(folding, args.a, args.a_format, p.m, k, p.a_matrices(), args.workspace);
  if (is_decoded(args.b, args.b_format) && with_b) {
    add_fold(folding, args.b, args.b_format, p.n, k, p.b_matrices(), args.workspace);
    args.options.constant_b = false;
  }
  return folding;
}

}  // namespace

Folding plan_folding(octile_gemm_args& args, bool planning) {
  if (!is_decoded(args.a, args.a_format) && !is_decoded(args.b, args.b_format)) return {};
  const Problem p = check_problem(args, planning);
  const Folding folding = fold(args, p, folds_b(p, args.options));
  args.workspace_bytes =
      args.workspace ? larger(args.workspace_bytes, int64_t{0}) - folding.workspace_bytes : 0;
  args.workspace = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(args.workspace) +
                                           folding.workspace_bytes);
  return folding;
}

int64_t folding_workspace_bound(const octile_gemm_args& given) {
  octile_gemm_args args = given;
  Problem p = check_problem(args, true);
  p.m = larger(p.m, 1);
  return fold(args, p, !p.groups_rows()).workspace_bytes;
}

}  // namespace octile
