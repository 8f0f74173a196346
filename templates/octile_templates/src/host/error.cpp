#include "host/error.hpp"

#include <cstdio>

namespace octile {
namespace {
thread_local char last_error[1024];
}

void set_last_error(const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
}

void check_cuda(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not surface again in the caller's next check
  fail(OCTILE_CUDA_ERROR, "CUDA failed to ", action, ": ", cudaGetErrorString(result));
}

}  // namespace octile

const char* octile_last_error(void) { return octile::last_error; }
