// Checks that several calls share. Each throws with the argument, the cause and the remedy.
#pragma once

#include "problem/footprint.hpp"

namespace octile {

constexpr int64_t kMaxSize = int64_t{1} << 30;  // keeps tile arithmetic in 32 bits

inline bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Plans may have NULL addresses, to which nothing may be added as to a pointer.
template <class T>
void advance(T*& address, int64_t bytes) {
  address = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

int32_t checked_size(int64_t size, const char* name, int64_t most = kMaxSize);

// The stride of a dimension of size 1 may be anything.
void check_stride(int64_t size, int64_t stride, int multiple, const char* operand,
                  const char* name);

void check_address(const void* address, int bytes, bool required, const char* owner,
                   const char* name);

// Only planning accepts NULL pointers.
void check_operand(const octile_operand& operand, const octile_format& format, const char* name,
                   int64_t rows, int64_t k, int64_t matrices, bool planning);

// The same for b or a layer's weights, which can't be e5m2.
void check_weights(const octile_operand& operand, const octile_format& format, const char* name,
                   int64_t rows, int64_t k, int64_t matrices, bool planning);

void check_float_type(int dtype, const char* name, const char* suffix = "");

// An array whose type is in the field `name`_dtype.
void check_floats(const void* address, int dtype, bool required, const char* name);

void check_ids(const void* address, int dtype, bool required);

// A result with a row for each token.
void check_token_output(const octile_output& out, int64_t tokens, int64_t cols, bool planning);

// Returns the alignment of each group's first row. 0 stands for the layout's default.
int32_t checked_alignment(int layout, int64_t alignment);

// `user` names what needs the workspace, and `call` the C function that was called.
void check_workspace(const void* address, int64_t bytes, int64_t needed, const char* user,
                     const char* call);

void check_activation(const octile_activation& activation);

// The checked activation as kernels take it. Without a gate they use an up of 0, whose factor is 1.
inline octile_activation with_defaults(octile_activation activation) {
  if (activation.alpha == 0) activation.alpha = 1;
  if (activation.ungated) activation.up_offset = 1;
  return activation;
}

inline bool is_plain_silu(const octile_activation& a) {
  const octile_activation full = with_defaults(a);
  return a.kind == OCTILE_SILU && full.alpha == 1 && a.limit == 0 && full.up_offset == 0;
}

}  // namespace octile
