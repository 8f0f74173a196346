// Turns runs of float32 values into one output's data and scales.
#pragma once

#include "octile/cast/numerics.cuh"
#include "octile/cast/unaligned.cuh"

namespace octile::cast {

// Blocks lie along a line, where neighbouring lanes hold their runs, so whole warps call these.
template <int kCount>
struct Writer {
  using Values = float[kCount];
  Cursor data, scale;
  Inside<kCount> inside;
  int lanes;   // the lanes that share a block
  bool leads;  // this thread's runs start their blocks

  OCTILE_DEVICE Writer(const Blocks& blocks, const Place& place, int64_t lines, int64_t length)
      : data(blocks.data, place),
        scale(blocks.scale, place, 0, blocks.position_shift),
        inside(place, lines, length),
        lanes((1u << blocks.position_shift) / kCount),
        leads((threadIdx.x & (lanes - 1)) == 0) {}

  OCTILE_DEVICE float amax(const Values& values) const {
    return largest_among<kLargestBlock / kCount>(largest_magnitude(values), lanes);
  }

  // Stores the block's scale, and returns what to multiply its elements by.
  OCTILE_DEVICE float write_scale(const Scaling& scaling, int line, const Values& values) const {
    return scale_block(scaling, amax(values), scale.at(line), leads && inside.has(line));
  }

  template <class Access>
  OCTILE_DEVICE void quantize(const Access& access, const Scaling& scaling, int line,
                              Values& values) const {
    write_data(access, scaling, line, values, write_scale(scaling, line, values));
  }

  template <class Access>
  OCTILE_DEVICE void write_data(const Access& access, const Scaling& scaling, int line,
                                Values& values, float ratio) const {
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, ratio);
    access.store(data, inside, line, encode(values, scaling.e5m2));
  }

  template <class T, class Access>
  OCTILE_DEVICE void normalize(const Access& access, int line, Values& values) const {
    const float largest = amax(values);
    if (inside.has(line)) {  // this avoids the slow division of zeros
      if (leads) global<T>(scale.at(line)) = T(largest);
      divide<T>(values, largest);
    }
    access.store(data, inside, line, pack<T>(values));
  }
};

}  // namespace octile::cast
