// The card that a call runs on, and kernel launches on it.
#pragma once

#include <cuda_runtime_api.h>

namespace octile {

constexpr int kMaxDevices = 64;

struct Device {
  int ordinal;
  int sm_count;
  double memory_bytes_per_us;  // at the peak
  char name[256];
};

// The current device. Throws unless it is a Hopper card.
const Device& current_device();

// The current device, or an H100 SXM where there is no Hopper card.
const Device& planning_device();

struct Launch {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool dependent = true;  // the kernel itself waits for the one before it
  void* stream = nullptr;
};

void launch_by_address(const void* kernel, const Launch& launch, const void** parameters);

template <class... Parameters>
void launch_kernel(const void* kernel, const Launch& launch, const Parameters&... parameters) {
  const void* addresses[] = {&parameters...};
  launch_by_address(kernel, launch, addresses);
}

}  // namespace octile
