/* What the examples share: device memory, error checks and random FP8 operands. */
#ifndef EXAMPLE_COMMON_H
#define EXAMPLE_COMMON_H

#include <cuda_runtime_api.h>
#include <math.h>
#include <octile.h>
#include <stdio.h>
#include <stdlib.h>

static inline void fail(const char* message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

static inline void check_cuda(cudaError_t result) {
  if (result != cudaSuccess) fail(cudaGetErrorString(result));
}

static inline void check(octile_status status) {
  if (status != OCTILE_SUCCESS) fail(octile_last_error());
}

static inline void* allocate(size_t bytes) {
  void* memory;
  check_cuda(cudaMalloc(&memory, bytes));
  return memory;
}

static inline void* upload(const void* values, size_t bytes) {
  void* memory = allocate(bytes);
  check_cuda(cudaMemcpy(memory, values, bytes, cudaMemcpyHostToDevice));
  return memory;
}

static inline void expect_close(const char* step, const float* got, const float* wanted,
                                size_t count, double tolerance) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < count; ++i) {
    error += pow(got[i] - wanted[i], 2);
    norm += pow(wanted[i], 2);
  }
  printf("%-14s relative error %.1e\n", step, sqrt(error / norm));
  if (!(sqrt(error / norm) <= tolerance)) fail("the result is wrong");
}

/* Makes a random [batch, rows, k] operand, and fills `rounded` with the values that it holds. */
static inline octile_operand quantize_random(int batch, int rows, int k, int block_rows,
                                             float* rounded) {
  const size_t count = (size_t)batch * rows * k, bytes = count * sizeof(float);
  float* values = malloc(bytes);
  if (!values) fail("out of memory");
  for (size_t i = 0; i < count; ++i) values[i] = 2.0f * rand() / RAND_MAX - 1;

  /* Scales that are contiguous along the rows load fastest. */
  const int scale_rows = rows / block_rows, scale_count = scale_rows * (k / 128);
  octile_cast_args cast = {
      .size = sizeof cast,
      .op = OCTILE_QUANTIZE,
      .rows = rows,
      .cols = k,
      .batch = batch,
      .block_rows = block_rows,
      .block_cols = 128,
      .x = {upload(values, bytes), k, 1, rows * k, .dtype = OCTILE_FLOAT32},
      .data = {allocate(count), k, 1, rows * k, .dtype = OCTILE_E4M3},
      .scale = {allocate(sizeof(float) * batch * scale_count), 1, scale_rows, scale_count,
                .dtype = OCTILE_FLOAT32},
  };
  check(octile_cast(&cast));

  cast.op = OCTILE_DEQUANTIZE;
  check(octile_cast(&cast));
  check_cuda(cudaMemcpy(rounded, cast.x.data, bytes, cudaMemcpyDeviceToHost));
  expect_close("cast", rounded, values, count, 4e-2);
  check_cuda(cudaFree(cast.x.data));
  free(values);

  return (octile_operand){
      .data = cast.data.data,
      .scale = cast.scale.data,
      .row_stride = k,
      .batch_stride = rows * k,
      .scale_row_stride = 1,
      .scale_k_stride = scale_rows,
      .scale_batch_stride = scale_count,
      .dtype = OCTILE_E4M3,
      .block_rows = block_rows,
  };
}

#endif
