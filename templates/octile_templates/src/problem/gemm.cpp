#include "problem/gemm.hpp"

#include "problem/checks.hpp"

namespace octile {
namespace {

// Returns whether every row starts and ends on 16 bytes.
bool check_output(const octile_output& out, const Problem& p, bool planning) {
  check_float_type(out.dtype, "out.dtype");
  if (p.is_empty()) return true;
  const int bytes = element_bytes(out.dtype), matrices = p.out_matrices();
  check_address(out.data, bytes, !planning, "out", ".data");
  check_stride(p.m, out.row_stride, 1, "out", "row_stride");
  check_stride(matrices, out.batch_stride, 1, "out", "batch_stride");
  require(p.m == 1 || out.row_stride >= p.n, "out.row_stride is ", out.row_stride,
          ", so rows of n = ", p.n, " would overlap; make it at least n");
  require(matrices == 1 || out.batch_stride >= p.n, "out.batch_stride is ", out.batch_stride,
          ", so the matrices would overlap; give each its own memory");
  const int vector = 16 / bytes;
  return is_aligned(out.data, 16) && p.n % vector == 0 &&
         (p.m == 1 || out.row_stride % vector == 0) &&
         (matrices == 1 || out.batch_stride % vector == 0);
}

void check_groups(const octile_gemm_args& args, Problem& p, bool planning) {
  const char* layout = kLayoutNames[p.layout];
  require(!args.bias, "bias is set, but the ", layout, " layout has none; pass NULL");
  require(args.a.block_rows == 1 || is_decoded(args.a, args.a_format), "the ", layout,
          " layout needs a.block_rows = 1, not ", args.a.block_rows);
  require(p.groups_rows() || args.b.block_rows == 1 || is_decoded(args.b, args.b_format), "the ",
          layout, " layout needs b.block_rows = 1, not ", args.b.block_rows);
  check_address(args.groups, sizeof(int32_t), !planning && !p.is_empty(), "", "groups");
  p.alignment = checked_alignment(p.layout, args.alignment);
  if (!p.groups_rows()) return;
  require(args.expected_m >= 0, "expected_m is ", args.expected_m, "; pass 0 if it is unknown");
  const int most = p.stacks_groups() ? ceil_div(p.m, larger(p.batch, 1)) : p.m;
  p.expected_m = args.expected_m ? smaller<int64_t>(args.expected_m, p.m) : most;
}

}  // namespace

int64_t most_tiles(const Problem& p, int tile_m, int tile_n) {
  int64_t row_tiles = int64_t{ceil_div(p.m, tile_m)} * p.batch;
  if (p.stacks_groups()) {
    const int runs =
        p.layout == OCTILE_INDICES ? ceil_div(p.m, p.alignment) : smaller(p.batch, p.m);
    row_tiles = int64_t{p.m / tile_m} + runs;
  }
  return smaller(row_tiles, kMaxSize) * ceil_div(p.n, tile_n);
}

Problem check_problem(const octile_gemm_args& args, bool planning) {
  Problem p = {};
  require(args.layout >= OCTILE_DENSE && args.layout <= OCTILE_K_GROUPED, "layout is ", args.layout,
          "; use an octile_layout");
  p.layout = args.layout;
  p.m = checked_size(args.m, "m");
  p.n = checked_size(args.n, "n");
  p.k = checked_size(args.k, "k");
  p.batch = checked_size(args.batch, "batch");
  p.a_dtype = args.a.dtype;
  p.a_block_rows = 1;
  const int64_t k = p.is_empty() ? 0 : p.k;
  if (!p.is_uncast()) {
    require(p.k % 16 == 0, "k is ", p.k, "; it must be a multiple of 16, so pad both operands");
    check_operand(args.a, args.a_format, "a", p.m, k, p.a_matrices(), planning);
    p.a_block_rows = args.a.block_rows;
    p.a_scale_order = scale_order(args.a, args.a_format, p.m, k, p.a_matrices());
  }
  check_weights(args.b, args.b_format, "b", p.n, k, p.b_matrices(), planning);
  p.out_aligned = check_output(args.out, p, planning);
  if (args.bias) check_floats(args.bias, args.bias_dtype, false, "bias");
  p.alignment = 1;
  if (p.layout != OCTILE_DENSE) check_groups(args, p, planning);
  p.b = weight_form(args.b, args.b_format, p.n, k);
  p.b_scale_order = scale_order(args.b, args.b_format, p.n, k, p.b_matrices());
  p.out_dtype = args.out.dtype;
  p.accumulate = args.out.accumulate != 0;
  p.has_bias = args.bias != nullptr;
  return p;
}

}  // namespace octile
