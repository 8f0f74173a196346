// The memory that an argument takes, for refusing outputs that would overwrite other arguments.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <numeric>

#include "host/error.hpp"

namespace octile {

class Footprint {
 public:
  struct Dimension {
    int64_t size, stride = 1;  // in elements, and already checked
  };

  // A NULL array takes no memory.
  Footprint(const char* name, const void* data, int element_bytes,
            std::initializer_list<Dimension> dimensions)
      : name_(name), start_(reinterpret_cast<uintptr_t>(data)), run_(element_bytes) {
    end_ = start_ + element_bytes;
    for (const auto [size, stride] : dimensions) {
      is_empty_ |= size <= 0;
      if (size <= 1) continue;
      end_ += Address{size - 1} * stride * element_bytes;
      if (stride == 1) run_ += Address{size - 1} * element_bytes;
      if (stride > 1) pitch_ = std::gcd(pitch_, stride * element_bytes);
    }
    is_empty_ |= !data;
  }

  void check_apart_from(const Footprint& other) const {
    require(!may_overlap(other), name_, " overlaps ", other.name_,
            " in memory; pass separate buffers");
  }

 private:
  using Address = __int128;  // the largest sizes times the largest strides pass 64 bits

  bool may_overlap(const Footprint& other) const {
    if (is_empty_ || other.is_empty_ || end_ <= other.start_ || other.end_ <= start_) return false;
    // Column slices of one buffer interleave: compare their places within the common pitch.
    const int64_t pitch = std::gcd(pitch_, other.pitch_);
    if (pitch == 0) return true;
    const Address offset = ((other.start_ - start_) % pitch + pitch) % pitch;
    return offset < run_ || offset > pitch - other.run_;
  }

  const char* name_;
  Address start_, end_, run_;
  int64_t pitch_ = 0;  // runs of contiguous bytes start a multiple of `pitch_` apart
  bool is_empty_ = false;
};

}  // namespace octile
