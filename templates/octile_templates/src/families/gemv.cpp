#include "families/gemv.hpp"

#include "host/device.hpp"

namespace octile::gemv {

int warps_for(const Problem& problem, const Variant& variant) {
  const int batches = ceil_div(problem.k, kBlockK * variant.batch_blocks);
  return ceil_div(batches, ceil_div(batches, variant.warps));
}

void launch(const octile_gemm_args& args, const Problem& problem, const GemmInstance& instance) {
  const auto describe = [&](const octile_operand& operand, const octile_format& format, int rows) {
    return Operand{static_cast<const char*>(operand.data), operand.row_stride,
                   describe_scales(operand, format, rows, problem.k, 1)};
  };
  const Params p = {describe(args.a, args.a_format, problem.m),
                    describe(args.b, args.b_format, problem.n),
                    problem.m,
                    problem.n,
                    problem.k,
                    bool(args.options.constant_b),
                    args.out,
                    {args.bias, args.bias_dtype}};
  const Variant& variant = *instance.gemv;
  const bool plain = p.a.scales.as_words && p.b.scales.as_words &&
                     (variant.format == kFp8 || p.b.scales.are_packed());
  const int warps = warps_for(problem, variant);
  const int sums = warps * instance.tile_m * (instance.tile_n + kSumsPadding);
  launch_kernel(plain ? variant.plain_kernel : variant.kernel,
                {dim3(ceil_div(problem.n, instance.tile_n)), 32 * warps, int(sums * sizeof(float)),
                 1, args.options.pdl != OCTILE_OFF, args.stream},
                p);
}

}  // namespace octile::gemv
