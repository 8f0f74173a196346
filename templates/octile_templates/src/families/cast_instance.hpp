// The cast and RMS norm instances of this build, as the generator describes them to the selector.
#pragma once

#include <octile.h>

#include <string_view>
#include <vector>

namespace octile::cast {

enum class Kind { kStream, kTiled, kRows };

struct Instance {
  const char* name;
  Kind kind;
  int op;  // an octile_cast_op; the tiled OCTILE_QUANTIZE also serves OCTILE_QUANTIZE_BOTH
  std::string_view variant;  // "", a 4-bit format's name, "by_bfloat16" or "by_float16"
  int dtype;                 // of the high-precision tensor
  int run;                   // elements
  int threads;
  int steps;                    // streaming and rows: the most runs a thread has in flight
  int tile_lines, tile_length;  // tiled
  int shared_bytes;
  const void* kernel;
};

const std::vector<Instance>& instances();

namespace norm {

// All but the last hold a row in registers, for few or many rows, whose runs are whole or have to
// be shifted. The last takes any arguments.
enum class Variant { kFew, kMany, kFewShifted, kManyShifted, kAny };

struct Instance {
  const char* name;
  Variant variant;
  int dtype;  // of x
  int steps;  // the segments that a warp takes at a time
  const void* kernel;
};

const std::vector<Instance>& instances();

}  // namespace norm
}  // namespace octile::cast
