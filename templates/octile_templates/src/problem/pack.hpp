// The rules for octile_pack_args, and the layout that packing gives each format.
#pragma once

#include "problem/format.hpp"

namespace octile {

struct PackedLayout {
  octile_operand operand;  // with no addresses
  octile_format format;
  int64_t data_bytes, scale_bytes;
};

// Only planning accepts NULL pointers.
PackedLayout check_pack(const octile_pack_args& args, bool planning);

}  // namespace octile
