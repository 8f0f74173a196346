// The card that a call runs on, and kernel launches on it.
#pragma once

#include <cuda_runtime_api.h>

namespace octile {

constexpr int kPortableCluster = 8;  // CTAs, which any whole Hopper card runs

// A whole card, or the slice of one that a MIG instance or a green context has.
struct Device {
  int ordinal;  // negative where there is no Hopper card, or it is only assumed
  int sm_count;
  double memory_bytes_per_us;  // at the peak
  const char* name;
  int max_cluster = kPortableCluster;  // of CTAs that each take a whole SM
  bool is_slice = false;
};

// The current device. Throws unless it is a Hopper card.
const Device& current_device();

// The current device, or an H100 SXM where there is no Hopper card, or else the assumed card.
const Device& planning_device();

// Plans are for a copy of `card`, or for an H100 SXM if it is null, until the process starts CUDA.
void assume_card(const Device* card);

// What to plan for: planning_device(), cut down to the stream's green context if it has one.
Device stream_device(void* stream);

// Returns `device`, or throws with the reason if it only stands in for a missing card.
inline Device require_card(const Device& device) {
  if (device.ordinal < 0) current_device();
  return device;
}

// A function of the driver, reached through the runtime so that libcuda isn't linked. It is as CUDA
// `version` declares it, or null if the driver is older than that.
template <class Pointer>
Pointer driver_function(const char* name, unsigned version) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault) !=
      cudaSuccess) {
    cudaGetLastError();  // the caller's next check must not see it
    return nullptr;
  }
  return reinterpret_cast<Pointer>(function);
}

// An empty kernel, never launched: the driver reports cluster sizes only for a given kernel.
const void* probe_kernel();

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
