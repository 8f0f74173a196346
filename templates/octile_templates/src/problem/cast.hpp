// The rules for a cast's arguments.
#pragma once

#include <octile.h>

namespace octile::cast {

// Throws unless the arguments are valid. Only a launch needs its pointers.
void check(const octile_cast_args& args, bool launching);

constexpr int kWholeRow = -1;  // as block_cols

inline bool is_empty(const octile_cast_args& args) {
  return args.rows == 0 || args.cols == 0 || args.batch == 0;
}

}  // namespace octile::cast
