// Decides whether a GEMM's input is cast to FP8, and whether a 4-bit weight is widened to FP8.
#pragma once

#include "dispatch/selector.hpp"

namespace octile {

enum class Route {
  kCast,     // the input is FP8, or a linear casts it first
  kUncast,   // an instance takes a linear's input as it is
  kWidened,  // a linear casts its input, and widens its weight to FP8 in slabs of rows
};

// Checks the type of a, and all of a linear's input. With `casts` the call is a linear.
Route choose_route(const octile_gemm_args& args, bool casts, const Device& device, bool planning);

// Whether this uncast request may be widened, at its own number of rows or a smaller one.
bool may_widen(const Request& request);

// The rows that are widened at a time, or 0 if they are too long.
int slab_rows(int n, int k);

// The time of the cast and of the widening.
double conversions_us(int m, int n, int k, const Device& device);

// The 1x128 cast of a linear's input `x` into `to`.
octile_cast_args input_cast(const octile_operand& x, const octile_operand& to, int64_t m,
                            int64_t k);

}  // namespace octile
