// Folds MX scales into the elements, which gives FP8 with power-of-two scales over longer runs.
#pragma once

#include "problem/format.hpp"

namespace octile {

struct Fold {
  octile_operand from;
  octile_format format;
  int rows, k, matrices;
  // Packed rows of `from`'s FP8 type, or of e4m3. A scale_k_stride of 0 asks for one scale a row.
  octile_operand to;
  float* worst_error;  // of a row with one scale; may be null
};

void launch_fold(const Fold& fold, bool dependent, void* stream);

}  // namespace octile
