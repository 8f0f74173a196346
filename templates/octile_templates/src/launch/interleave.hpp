// Brings a weight into the layout that its format's decoder reads fastest.
#pragma once

#include "problem/format.hpp"

namespace octile {

// Writes `args.data` and `args.scale`, with the strides of `to`.
void launch_interleave(const octile_pack_args& args, const octile_operand& to);

}  // namespace octile
