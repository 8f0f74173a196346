// What careless callers do to valid arguments, and what they may expect in return.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "calls.hpp"
#include "pretend_card.hpp"

constexpr int64_t kAddressBits = (int64_t{1} << 47) - 1;

inline int succeeded = 0, refused = 0;

// Whether the call succeeded, or was refused with a message before any launch.
inline bool clean(octile_status status) {
  const bool explained = (status == OCTILE_INVALID || status == OCTILE_UNSUPPORTED) &&
                         std::strlen(octile_last_error()) > 0;
  ++(status == OCTILE_SUCCESS ? succeeded : refused);
  const bool launched = std::exchange(pretend::launches, 0) > 0;
  return std::exchange(pretend::refusals, 0) == 0 &&
         (status == OCTILE_SUCCESS || (explained && !launched));
}

inline int64_t pick(std::initializer_list<int64_t> values) {
  return values.begin()[generator() % values.size()];
}

inline int64_t extreme() {
  const int64_t power = int64_t{1} << generator() % 63;
  return pick({0,     1,     2,         3,          4,          5,         16,
               128,   -1,    INT32_MAX, INT32_MIN,  INT64_MAX,  INT64_MIN, power,
               power, power, power - 1, power - 16, power + 16, -power});
}

#define CHANGE(field) change(args.field, #field)
template <class T>
void change(T& field, const char* name) {
  if (generator() % 16) return;
  const int64_t value = std::is_pointer_v<T> ? extreme() & kAddressBits : extreme();
  std::memcpy(&field, &value, sizeof field);
  context += std::string(" ") + name + "=" + std::to_string((int64_t)field);
}

inline const char* random_kernel() {
  return octile_kernel_name(generator() % octile_kernel_count());
}

inline int64_t extent(int64_t usual) { return generator() % 6 ? usual : extreme(); }

inline void change_operand(octile_operand& args) {
  CHANGE(data), CHANGE(scale), CHANGE(row_stride), CHANGE(batch_stride), CHANGE(dtype);
  CHANGE(scale_row_stride), CHANGE(scale_k_stride), CHANGE(scale_batch_stride);
  CHANGE(block_rows);
}

inline void change_options(octile_options& args) {
  CHANGE(schedule), CHANGE(splits), CHANGE(raster), CHANGE(swizzle);
  CHANGE(sm_limit), CHANGE(pdl), CHANGE(batch_invariant);
}

inline octile_activation random_activation() {
  octile_activation args = {};
  args.kind = generator() % 5;
  if (args.kind == OCTILE_SITU) args.gate_soft_limit = 4;
  if (generator() % 4) return args;
  constexpr float kValues[] = {0, 1, 7, -1, 1e-45f, 3e38f, INFINITY, -INFINITY, NAN};
  for (float* field :
       {&args.alpha, &args.limit, &args.up_offset, &args.gate_soft_limit, &args.up_soft_limit}) {
    if (generator() % 4 == 0) *field = kValues[generator() % std::size(kValues)];
  }
  CHANGE(kind), CHANGE(ungated), CHANGE(reserved);
  return args;
}

// Gives `call` a heap block of exactly the size that the struct claims.
template <class Struct, class Call>
void check_sizes(const char* type, const Struct& valid, Call call) {
  const auto with_size = [&](int64_t size) {
    context = std::string(" ") + type + ".size=" + std::to_string(size);
    std::vector<char> bytes(size >= 8 && size <= 4096 ? size : 8);
    std::memcpy(bytes.data(), &valid, std::min(bytes.size(), sizeof valid));
    std::memcpy(bytes.data(), &size, sizeof size);
    return call(reinterpret_cast<Struct*>(bytes.data()));
  };
  constexpr int64_t kSize = sizeof valid;
  for (int64_t size :
       {INT64_MIN, int64_t{-1}, int64_t{0}, int64_t{8}, kSize - 8, kSize + 8, INT64_MAX}) {
    EXPECT(with_size(size) == OCTILE_INVALID);
  }
  EXPECT(with_size(kSize) == OCTILE_SUCCESS);
  EXPECT(call(nullptr) == OCTILE_INVALID);
  pretend::launches = 0;
}

// Prints the counts, and returns the program's exit status.
inline int report() {
  std::printf("%d succeeded, %d refused, %d failed\n", succeeded, refused, failures);
  return failures > 0;
}
