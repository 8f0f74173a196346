// Errors are exceptions inside the library and status codes at its boundary.
#pragma once

#include <cuda_runtime_api.h>
#include <octile.h>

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

void check_cuda(cudaError_t result, const char* action);
void set_last_error(const char* message) noexcept;

// Runs the body of an exported function.
template <class Body>
octile_status guarded(Body&& body) noexcept {
  try {
    body();
    return OCTILE_SUCCESS;
  } catch (const Error& error) {
    set_last_error(error.what());
    return error.status;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return OCTILE_INTERNAL_ERROR;
  }
}

// Throws unless a caller's struct has the size that this library's octile.h gives it.
template <class Struct>
void check_struct(const Struct* given, const char* type) {
  require(given, "the ", type, " pointer is NULL; pass the address of a struct");
  require(given->size == sizeof(Struct), type, ".size is ", given->size, ", not ", sizeof(Struct),
          "; set it to sizeof(", type, "), and compile with this library's octile.h");
}

// A checked copy of a caller's struct.
template <class Struct>
Struct read_struct(const Struct* given, const char* type) {
  check_struct(given, type);
  return *given;
}

}  // namespace octile
