// The rules for the arguments of a cast, and of the RMS norm with its cast.
#pragma once

#include <octile.h>

namespace octile::cast {

// Throws unless the arguments are valid. Only a launch needs its pointers.
void check(const octile_cast_args& args, bool launching);

// The same. Returns the rows of all matrices, or 0 if there is nothing to do.
int32_t check(const octile_rms_norm_args& args, bool launching);

constexpr int kWholeRow = -1;  // as block_cols

inline bool is_empty(const octile_cast_args& args) {
  return args.rows == 0 || args.cols == 0 || args.batch == 0;
}

}  // namespace octile::cast
