/* Casts activations and three experts' weights to FP8, multiplies them dense and grouped, and
 * checks every step against the host. It needs neither Python nor PyTorch. */
#include <cuda_runtime_api.h>
#include <math.h>
#include <octile.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 200, N = 256, K = 384, GROUPS = 3, K_BLOCKS = K / 128 };

static void fail(const char* message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

static void check_cuda(cudaError_t result) {
  if (result != cudaSuccess) fail(cudaGetErrorString(result));
}

static void check(octile_status status) {
  if (status != OCTILE_SUCCESS) fail(octile_last_error());
}

static void* allocate(size_t bytes) {
  void* memory;
  check_cuda(cudaMalloc(&memory, bytes));
  return memory;
}

static void* upload(const void* values, size_t bytes) {
  void* memory = allocate(bytes);
  check_cuda(cudaMemcpy(memory, values, bytes, cudaMemcpyHostToDevice));
  return memory;
}

static void expect_close(const char* step, const float* got, const float* wanted, size_t count,
                         double tolerance) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < count; ++i) {
    error += pow(got[i] - wanted[i], 2);
    norm += pow(wanted[i], 2);
  }
  printf("%-14s relative error %.1e\n", step, sqrt(error / norm));
  if (!(sqrt(error / norm) <= tolerance)) fail("the result is wrong");
}

/* Makes a random [batch, rows, K] operand, and fills `rounded` with the values that it holds. */
static octile_operand quantize_random(int batch, int rows, int block_rows, float* rounded) {
  const size_t count = (size_t)batch * rows * K, bytes = count * sizeof(float);
  float* values = malloc(bytes);
  if (!values) fail("out of memory");
  for (size_t i = 0; i < count; ++i) values[i] = 2.0f * rand() / RAND_MAX - 1;

  /* Scales that are contiguous along the rows load fastest. */
  const int scale_rows = rows / block_rows, scale_count = scale_rows * K_BLOCKS;
  octile_cast_args cast = {
      .size = sizeof cast,
      .op = OCTILE_QUANTIZE,
      .rows = rows,
      .cols = K,
      .batch = batch,
      .block_rows = block_rows,
      .block_cols = 128,
      .x = {upload(values, bytes), K, 1, rows * K, .dtype = OCTILE_FLOAT32},
      .data = {allocate(count), K, 1, rows * K, .dtype = OCTILE_E4M3},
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
      .row_stride = K,
      .batch_stride = rows * K,
      .scale_row_stride = 1,
      .scale_k_stride = scale_rows,
      .scale_batch_stride = scale_count,
      .dtype = OCTILE_E4M3,
      .block_rows = block_rows,
  };
}

static void multiply(octile_gemm_args args, float out[M][N]) {
  const size_t bytes = sizeof(float) * M * N;
  args.out = (octile_output){.data = allocate(bytes), .row_stride = N, .dtype = OCTILE_FLOAT32};

  octile_plan plan = {.size = sizeof plan};
  check(octile_gemm_plan(&args, &plan));
  printf("running %s\n", plan.kernel);
  args.workspace = allocate(plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;

  check(octile_gemm(&args));
  check_cuda(cudaMemcpy(out, args.out.data, bytes, cudaMemcpyDeviceToHost));
  check_cuda(cudaFree(args.out.data));
  check_cuda(cudaFree(args.workspace));
}

static float a[M][K], b[GROUPS][N][K], got[M][N], wanted[M][N];

static void multiply_on_host(const int32_t* ends) {
  for (int row = 0, group = 0; row < M; ++row) {
    while (row >= ends[group]) ++group;
    for (int column = 0; column < N; ++column) {
      double sum = 0;
      for (int k = 0; k < K; ++k) sum += (double)a[row][k] * b[group][column][k];
      wanted[row][column] = (float)sum;
    }
  }
}

int main(void) {
  printf("Octile %s with %d instances\n", octile_version(), (int)octile_kernel_count());
  octile_gemm_args args = {.size = sizeof args, .m = M, .n = N, .k = K, .batch = 1};
  args.a = quantize_random(1, M, 1, *a);
  args.b = quantize_random(GROUPS, N, 128, **b);

  multiply(args, got); /* every row by the first expert */
  multiply_on_host((int32_t[]){M});
  expect_close("dense GEMM", *got, *wanted, M * N, 1e-3);

  const int32_t ends[GROUPS] = {37, 37, M}; /* unpadded, and the second expert has no rows */
  args.layout = OCTILE_OFFSETS;
  args.batch = GROUPS;
  args.groups = upload(ends, sizeof ends);
  args.alignment = 1;
  multiply(args, got);
  multiply_on_host(ends);
  expect_close("grouped GEMM", *got, *wanted, M * N, 1e-3);

  puts("all results are right");
  return 0;
}
