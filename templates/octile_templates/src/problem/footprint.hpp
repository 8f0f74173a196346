// The memory that an argument takes, for refusing outputs that would overwrite other arguments.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <map>
#include <utility>

#include "host/error.hpp"
#include "problem/format.hpp"

namespace octile {

class Footprint {
 public:
  struct Dimension {
    int64_t size = 1, stride = 1;  // in elements, and already checked
  };

  Footprint() = default;  // takes no memory, and neither does a NULL array

  // It has at most four dimensions.
  Footprint(const char* name, const void* data, int element_bytes,
            std::initializer_list<Dimension> dimensions)
      : name_(name), element_bytes_(element_bytes), start_(reinterpret_cast<uintptr_t>(data)) {
    std::copy(dimensions.begin(), dimensions.end(), dimensions_);
    last_ = start_ + element_bytes - 1;
    is_empty_ = !data;
    for (const auto [size, stride] : dimensions) {
      is_empty_ |= size <= 0;
      if (size > 1) last_ += Bytes{size - 1} * stride * element_bytes;
    }
  }

  void check_apart_from(const Footprint& other) const {
    require(!overlaps(other), name_, " overlaps ", other.name_,
            " in memory; pass separate buffers");
  }

 private:
  using Bytes = __int128;  // the largest sizes times the largest strides pass 64 bits
  using Steps = std::map<Bytes, Bytes, std::greater<>>;  // the most steps of each stride

  // Arrays may interleave. They share a byte just if steps forward from the start of one, and steps
  // back from the last byte of the other, can add up to the distance between these two.
  bool overlaps(const Footprint& other) const {
    if (is_empty_ || other.is_empty_ || last_ < other.start_ || other.last_ < start_) return false;
    Steps steps;
    for (const Footprint* each : {this, &other}) {
      steps[1] += each->element_bytes_ - 1;
      for (const auto [size, stride] : each->dimensions_) {
        if (size > 1 && stride > 0) steps[Bytes{stride} * each->element_bytes_] += size - 1;
      }
    }
    int tries = 1 << 22;  // slices of one buffer take a few; running out counts as an overlap
    const Bytes reach = last_ - start_ + other.last_ - other.start_;
    return can_cover(other.last_ - start_, steps.begin(), reach, tries);
  }

  // Whether steps from `longest` on, which span `reach` in all, can add up to `distance`. It tries
  // each count of the longest step that leaves the shorter ones no more than they span.
  static bool can_cover(Bytes distance, Steps::iterator longest, Bytes reach, int& tries) {
    const auto [stride, most] = *longest;
    if (stride == 1 || --tries < 0) return true;
    reach -= stride * most;
    for (Bytes count = smaller(most, distance / stride);
         count >= 0 && distance - count * stride <= reach; --count) {
      if (can_cover(distance - count * stride, std::next(longest), reach, tries)) return true;
    }
    return false;
  }

  const char* name_ = "";
  int element_bytes_ = 1;
  Dimension dimensions_[4];
  Bytes start_ = 0, last_ = 0;
  bool is_empty_ = true;
};

// Throws if anything that a call writes overlaps something else that it reads or writes.
template <class Footprints = std::initializer_list<Footprint>>
void check_apart(const Footprints& written, std::initializer_list<Footprint> read) {
  for (auto each = written.begin(); each != written.end(); ++each) {
    for (const Footprint& other : read) each->check_apart_from(other);
    for (auto earlier = written.begin(); earlier != each; ++earlier)
      each->check_apart_from(*earlier);
  }
}

inline Footprint data_of(const char* name, const octile_operand& operand, int matrices, int rows,
                         int k) {
  return {name,
          operand.data,
          element_bytes(operand.dtype),
          {{matrices, operand.batch_stride},
           {rows, operand.row_stride},
           {k / elements_per_byte(operand.dtype)}}};
}

// An array that is laid out as the operand's scales are.
inline Footprint like_scales(const char* name, const void* data, int element_bytes,
                             const octile_operand& operand, const octile_format& format,
                             int matrices, int rows, int k) {
  const Footprint::Dimension batch = {matrices, operand.scale_batch_stride};
  if (is_packed(format)) {
    const PackedShape shape = packed_shape(format, rows, k);
    return {name,
            data,
            element_bytes,
            {batch, {shape.chunks, format.scale_block_stride}, {shape.chunk_scales()}}};
  }
  return {name,
          data,
          element_bytes,
          {batch,
           {ceil_div(rows, operand.block_rows), operand.scale_row_stride},
           {ceil_div(k, group_size(format, k)), operand.scale_k_stride}}};
}

inline Footprint scales_of(const char* name, const octile_operand& operand,
                           const octile_format& format, int matrices, int rows, int k) {
  return like_scales(name, operand.scale, scale_bytes(format.scale_type), operand, format, matrices,
                     rows, k);
}

// Throws if anything in `written` overlaps a tensor of the weight. `names` are those of the weight
// and of its scales, as which its further tensors count.
inline void check_apart_from_weight(std::initializer_list<Footprint> written,
                                    std::pair<const char*, const char*> names, octile_operand w,
                                    const octile_format& format, int matrices, int rows, int k) {
  const auto [name, scales] = names;
  if (is_packed(format)) w = with_row_exponents(w, format, k);
  check_apart(written,
              {data_of(name, w, matrices, rows, is_packed(format) ? round_up(k, 32) : k),
               scales_of(scales, w, format, matrices, rows, k),
               like_scales(scales, w.zero_point, 1, w, format, matrices, rows, k),
               {scales, w.row_exponent, 1, {{matrices, w.row_exponent_batch_stride}, {rows}}},
               {scales,
                w.global_scale,
                sizeof(float),
                {{matrices, w.global_scale_batch_stride}, {rows, w.global_scale_row_stride}}}});
}

}  // namespace octile
