// Whether a call's input reaches its kernels uncast. Those kernels multiply 16-bit rows by packed
// 4-bit weights. Some of their instances cast the rows themselves, where cast_input allows it.
#pragma once

#include <initializer_list>

#include "problem/format.hpp"

namespace octile {

enum InputPath : int64_t {
  kCastInput,
  kUncastInput,
  kUncastIfLegal,  // the weights also run on cast input, which serves if no instance takes this
};

struct NamedWeight {
  const char* name;
  const octile_operand& operand;
  const octile_format& format;
  int64_t rows, k;
};

// Throws, with the remedy, if a format or cast_input needs uncast input and the call can't have it.
// The operands need not have been checked.
InputPath input_path(const octile_operand& x, const char* x_name, int64_t rows,
                     std::initializer_list<NamedWeight> weights, int cast_input);

}  // namespace octile
