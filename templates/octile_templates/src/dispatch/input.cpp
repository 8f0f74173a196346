#include "dispatch/input.hpp"

#include "dispatch/plan_cache.hpp"
#include "families/cast.hpp"

namespace octile {
namespace {

constexpr int kRememberedRoutes = 1024;
constexpr int kSlabMultiple = 384;  // a slab's rows; tiles of 64, 128 and 192 divide it

void check_linear_input(const octile_gemm_args& args, bool planning) {
  require(args.layout == OCTILE_DENSE && args.batch == 1, "layout is ", args.layout,
          " and batch is ", args.batch, "; a linear layer takes OCTILE_DENSE and 1");
  check_float_type(args.a.dtype, "a.dtype");
  const int64_t m = checked_size(args.m, "m"), k = checked_size(args.k, "k");
  check_address(args.a.data, element_bytes(args.a.dtype), !planning && m * k > 0, "a", ".data");
  check_stride(m, args.a.row_stride, 1, "a", "row_stride");
}

// The estimated time with a widened weight. Throws if this library lacks a kernel for that.
double widened_us(Request r, const Device& device) {
  Problem& p = r.problem;
  octile_operand x = {}, to = {};
  x.dtype = p.a_dtype, x.row_stride = to.row_stride = p.k, to.scale_k_stride = round_up(p.m, 4);
  cast::plan(input_cast(x, to, p.m, p.k), device);
  const int n = p.n, slab = slab_rows(n, p.k);
  p.a_dtype = OCTILE_E4M3, p.a_scale_order = kAlongRows;
  p.b = {kDefaultFormat, 1, p.k > 128};
  r.avoids_workspace = true;
  const auto gemm_us = [&](int rows) {
    p.n = rows;
    const Choice choice = select(r, device);
    return choice.basis == Basis::kFallback ? INFINITY : choice.estimated_us;
  };
  return conversions_us(p.m, n, p.k, device) + n / slab * gemm_us(slab) +
         (n % slab ? gemm_us(n % slab) : 0);
}

// For a request that names no instance. Where nothing can run it uncast, the answer is kCast.
Route fastest_route(const Request& r, const Device& device) {
  Route route = Route::kCast;
  try {
    const Choice choice = select(r, device);
    route = Route::kUncast;
    // The tuner timed an instance that casts against the dispatcher's choice, so its rule stands.
    const bool is_settled = choice.basis == Basis::kRule && choice.instance->casts();
    // On a slice of the card, the caller may have sized the workspace for another stream.
    if (!is_settled && !device.is_slice && may_widen(r) &&
        widened_us(r, device) < choice.estimated_us)
      route = Route::kWidened;
  } catch (const Error&) {
  }
  return route;
}

}  // namespace

Route choose_route(const octile_gemm_args& args, bool casts, const Device& device, bool planning) {
  if (casts) check_linear_input(args, planning);
  require(casts || is_fp8(args.a.dtype), "a.dtype is ", args.a.dtype,
          "; use OCTILE_E4M3 or OCTILE_E5M2, or call octile_linear");
  if (args.n == 0 || args.k == 0 || args.batch == 0) return Route::kCast;  // no weight is read
  const InputPath path = input_path(
      args.a, "a", args.m, {{"b", args.b, args.b_format, args.n, args.k}}, args.options.cast_input);
  if (path == kCastInput) return Route::kCast;
  const Request r = check_request(args, device, planning);
  Route route = Route::kUncast;
  if (!r.kernel) {
    static PlanCache<Request, Route, kRememberedRoutes> cache;
    route = cache.find(r, [&] { return fastest_route(r, device); });
  } else if (!r.kernel->takes_uncast) {
    route = may_widen(r) ? Route::kWidened : Route::kCast;
  }
  // The selector then tells why an input that must stay uncast can't run.
  return route == Route::kCast && path == kUncastInput ? Route::kUncast : route;
}

bool may_widen(const Request& r) {
  const Problem& p = r.problem;
  if (p.k % 16 || !slab_rows(p.n, p.k) || cast_refusal(r)) return false;
  if (r.kernel) return r.kernel->format == kDefaultFormat;
  return p.m >= kWidenFromRows && !r.schedule;  // batch_invariant sets the schedule too
}

int slab_rows(int n, int k) {
  if (int64_t{n} * k <= kWidenedSlabBytes) return n;
  const int most = kWidenedSlabBytes / k / kSlabMultiple * kSlabMultiple;
  return most ? round_up(ceil_div(n, ceil_div(n, most)), kSlabMultiple) : 0;
}

double conversions_us(int m, int n, int k, const Device& device) {
  const double bytes = (3.0 * m + 1.55 * n) * k;  // read and written, with the weight's scales
  return (1 + ceil_div(n, slab_rows(n, k))) * kConversionLaunchUs +
         bytes / (kStreamedShare * device.memory_bytes_per_us);
}

octile_cast_args input_cast(const octile_operand& x, const octile_operand& to, int64_t m,
                            int64_t k) {
  octile_cast_args cast = {};
  cast.rows = m, cast.cols = k, cast.batch = 1;
  cast.block_rows = 1, cast.block_cols = 128;
  cast.x = {const_cast<void*>(x.data), m > 1 ? x.row_stride : k, 1, 0, 0, x.dtype, 0};
  cast.data = {const_cast<void*>(to.data), to.row_stride, 1, 0, 0, OCTILE_E4M3, 0};
  cast.scale = {const_cast<float*>(to.scale), 1, to.scale_k_stride, 0, 0, OCTILE_FLOAT32, 0};
  return cast;
}

}  // namespace octile
