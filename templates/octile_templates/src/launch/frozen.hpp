// The conversions of a frozen weight for the backward pass. The arguments have been checked.
#pragma once

#include <octile.h>

namespace octile {

void launch_dequantize_packed(const octile_dequantize_packed_args& args);
void launch_transpose(const octile_transpose_args& args);

}  // namespace octile
