// Errors are exceptions inside the library and status codes at its boundary.
#pragma once

#include <cuda_runtime_api.h>
#include <octile.h>

#include <cstdio>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>

namespace octile {

struct Error : std::runtime_error {
  Error(octile_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  octile_status status;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(octile_status status, const Parts&... parts) {
  throw Error(status, join(parts...));
}

// The message names the argument, the cause and the remedy.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(OCTILE_INVALID, parts...);
}

// The same for valid arguments that this card or this build can't run.
template <class... Parts>
void require_support(bool holds, const Parts&... parts) {
  if (!holds) fail(OCTILE_UNSUPPORTED, parts...);
}

inline void check_cuda(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not surface again in the caller's next check
  fail(OCTILE_CUDA_ERROR, "CUDA failed to ", action, ": ", cudaGetErrorString(result));
}

inline thread_local char last_error[1024];

// Runs the body of an exported function.
template <class Body>
octile_status guarded(Body&& body) noexcept {
  try {
    body();
    return OCTILE_SUCCESS;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    const auto* own = dynamic_cast<const Error*>(&error);
    return own ? own->status : OCTILE_INTERNAL_ERROR;
  }
}

// A caller's struct, which must have the size that this library's octile.h gives it.
template <class Struct>
Struct& checked_struct(Struct* given, const char* type) {
  require(given, "the ", type, " pointer is NULL; pass the address of a struct");
  require(given->size == sizeof(Struct), type, ".size is ", given->size, ", not ", sizeof(Struct),
          "; set it to sizeof(", type, "), and compile with this library's octile.h");
  return *given;
}

// Where a call writes its result.
template <class T>
T& result_at(T* address, const char* name) {
  require(address, name, " is NULL; pass the address of a variable for the result");
  return *address;
}

}  // namespace octile
