#include "host/error.hpp"

#include <algorithm>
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

int64_t struct_size(const void* given, int64_t first_size, const char* type) {
  constexpr int64_t kLargestStruct = 4096;
  require(given, "the ", type, " pointer is NULL; pass the address of a struct");
  int64_t size;
  std::memcpy(&size, given, sizeof size);
  require(size >= first_size && size <= kLargestStruct, type, ".size is ", size,
          "; set it to sizeof(", type, ")");
  return size;
}

void read_struct(const void* given, void* ours, int64_t our_size, int64_t first_size,
                 const char* type) {
  const int64_t size = struct_size(given, first_size, type);
  const auto* bytes = static_cast<const char*>(given);
  const int64_t shared = std::min(size, our_size);
  if (std::any_of(bytes + shared, bytes + size, [](char byte) { return byte != 0; })) {
    fail(OCTILE_UNSUPPORTED, type, " sets fields from a newer octile.h; update the library");
  }
  std::memset(ours, 0, our_size);
  std::memcpy(ours, given, shared);
}

}  // namespace octile

const char* octile_last_error(void) { return octile::last_error; }
