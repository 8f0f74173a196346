// The driver's functions, reached through the runtime so that libcuda isn't linked.
#pragma once

#include <cuda_runtime_api.h>

namespace octile {

// The function as CUDA `version` declares it, or null if the driver is older than that.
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

}  // namespace octile
