// Valid arguments for the calls of octile.h, and a check that counts its failures.
#pragma once

#include <octile.h>

#include <cstdio>
#include <random>
#include <string>

inline std::mt19937_64 generator(1);
inline std::string context;  // of the call under test, for the report of a failure
inline int failures = 0;

#define EXPECT(condition) expect(condition, #condition)
inline void expect(bool holds, const char* what) {
  if (holds || ++failures > 20) return;
  std::printf("FAILED %s:%s (%s)\n", what, context.c_str(), octile_last_error());
}

// Device memory is never read by the host, so any address serves.
template <class T = void>
T* address(int64_t buffer) {
  return reinterpret_cast<T*>(buffer << 44);
}

inline void lay_out(octile_operand& operand, int64_t rows, int64_t k) {
  // Unsigned, so that extreme sizes wrap here and not in a report of the sanitizer.
  const uint64_t pitch = (uint64_t(rows) + 3) / 4 * 4, k_blocks = (uint64_t(k) + 127) / 128;
  const bool row_major = generator() % 2;
  operand.row_stride = k;
  operand.batch_stride = uint64_t(rows) * k;
  operand.scale_row_stride = row_major ? k_blocks : 1;
  operand.scale_k_stride = row_major ? 1 : pitch;
  operand.scale_batch_stride = pitch * k_blocks;
}

inline octile_gemm_args valid_gemm(int64_t m, int64_t n, int64_t k) {
  octile_gemm_args args = {};
  args.size = sizeof args;
  args.m = m, args.n = n, args.k = k, args.batch = 1;
  args.a = {address(1), address<float>(2), 0, 0, 0, 0, 0, OCTILE_E4M3, 1};
  args.b = {address(3), address<float>(4), 0, 0, 0, 0, 0, OCTILE_E4M3, 128};
  lay_out(args.a, m, k);
  lay_out(args.b, n, k);
  args.out = {address(5), n, int64_t(uint64_t(m) * n), OCTILE_BFLOAT16, 0};
  args.workspace = address(6);
  args.workspace_bytes = 32 << 20;
  return args;
}

inline octile_cast_args valid_cast(int64_t rows, int64_t cols) {
  octile_cast_args args = {};
  args.size = sizeof args;
  args.rows = rows, args.cols = cols, args.batch = 1;
  args.block_rows = 1, args.block_cols = 128;
  const auto tensor = [&](int buffer, int dtype) {
    const bool row_major = generator() % 3;
    const int64_t matrix = uint64_t(rows) * cols;
    return octile_tensor{
        address(buffer), row_major ? cols : 1, row_major ? 1 : rows, matrix, matrix, dtype, 0};
  };
  args.x = tensor(1, OCTILE_BFLOAT16);
  args.data = tensor(2, OCTILE_E4M3), args.scale = tensor(3, OCTILE_FLOAT32);
  args.second_data = tensor(4, OCTILE_E4M3), args.second_scale = tensor(5, OCTILE_FLOAT32);
  return args;
}
