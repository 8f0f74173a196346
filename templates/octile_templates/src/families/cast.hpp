// The cast family, with the RMS norm: from a caller's checked arguments to a launch.
#pragma once

#include "host/device.hpp"
#include "octile/cast/norm_params.hpp"
#include "problem/cast.hpp"

namespace octile::cast {

template <class KernelParams>
struct Plan {
  const char* name;
  const void* kernel;
  Launch launch;
  KernelParams params;

  void run() const { launch_kernel(kernel, launch, params); }
};

// Both plans are for calls that aren't empty, and throw if this build lacks the instance.
Plan<Params> plan(const octile_cast_args& args, const Device& device);

namespace norm {
Plan<Params> plan(const octile_rms_norm_args& args, int32_t all_rows, const Device& device);
}

constexpr char kMissingInstanceRemedy[] =
    "; generate it again with the cast family, as --only 'cast*' does";

// The stride of an extent of 1 may be anything, so it is dropped.
View view_of(const octile_tensor& tensor, int64_t rows, int64_t cols, int64_t batch, int64_t outer);

// Whether runs of `count` elements can move in the widest accesses.
bool is_aligned(const View& view, int dtype, int count);

constexpr uint32_t kMantissa = 0x7fffff;  // of a float

}  // namespace octile::cast
