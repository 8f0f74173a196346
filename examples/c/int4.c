/* Packs an INT4 weight as a checkpoint holds it, and runs a linear layer on bfloat16 input: uncast,
 * and then cast to FP8 where that is faster. It checks both against the host. */
#include <octile.h>
#include <string.h>

#include "common.h"

enum { M = 300, N = 520, K = 384, GROUP = 64 };

static uint8_t codes[N][K / 2], zero_points[N][K / GROUP];
static float scales[N][K / GROUP], x[M][K], got[M][N], wanted[M][N];
static uint16_t x_bits[M][K];

static void draw_operands(void) {
  for (int n = 0; n < N; ++n) {
    for (int i = 0; i < K / 2; ++i) codes[n][i] = rand() % 256;
    for (int i = 0; i < K / GROUP; ++i) {
      scales[n][i] = 0.01f + 0.02f * rand() / RAND_MAX;
      zero_points[n][i] = 6 + rand() % 5;
    }
  }
  for (int i = 0; i < M * K; ++i) {
    const float value = (rand() % 256 - 128) / 64.0f; /* bfloat16 holds it exactly */
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    x[i / K][i % K] = value;
    x_bits[i / K][i % K] = bits >> 16;
  }
}

static void multiply_on_host(void) {
  for (int i = 0; i < M * N; ++i) {
    const int m = i / N, n = i % N;
    double sum = 0;
    for (int k = 0; k < K; ++k) {
      const int code = codes[n][k / 2] >> k % 2 * 4 & 15;
      sum += (double)x[m][k] * (code - zero_points[n][k / GROUP]) * scales[n][k / GROUP];
    }
    wanted[m][n] = (float)sum;
  }
}

static void pack_weight(octile_gemm_args* args) {
  octile_pack_args pack = {
      .size = sizeof pack,
      .rows = N,
      .k = K,
      .batch = 1,
      .weight = {.dtype = OCTILE_UINT4,
                 .data = upload(codes, sizeof codes),
                 .row_stride = K / 2,
                 .block_rows = 1,
                 .scale = upload(scales, sizeof scales),
                 .zero_point = upload(zero_points, sizeof zero_points),
                 .scale_row_stride = K / GROUP,
                 .scale_k_stride = 1},
      .format = {.scale_type = OCTILE_SCALES_FLOAT32, .block_cols = GROUP},
  };
  int64_t data_bytes, scale_bytes;
  check(octile_pack_bytes(&pack, &data_bytes, &scale_bytes));
  pack.data = allocate(data_bytes);
  pack.scale = allocate(scale_bytes);
  check(octile_pack(&pack, &args->b, &args->b_format));
}

static void multiply(octile_gemm_args args, int rows, double tolerance) {
  args.m = rows;
  octile_plan plan = {.size = sizeof plan};
  check(octile_linear_plan(&args, &plan));
  check(octile_linear(&args));
  check_cuda(cudaMemcpy(got, args.out.data, sizeof got, cudaMemcpyDeviceToHost));
  expect_close(plan.kernel, *got, *wanted, (size_t)rows * N, tolerance);
}

int main(void) {
  printf("Octile %s with %d instances\n", octile_version(), (int)octile_kernel_count());
  draw_operands();
  multiply_on_host();
  octile_gemm_args args = {.size = sizeof args, .m = M, .n = N, .k = K, .batch = 1};
  pack_weight(&args);
  args.a = (octile_operand){
      .data = upload(x_bits, sizeof x_bits), .row_stride = K, .dtype = OCTILE_BFLOAT16};
  args.out = (octile_output){allocate(sizeof got), .row_stride = N, .dtype = OCTILE_FLOAT32};
  multiply(args, 3, 4e-3); /* uncast calls need no workspace */
  multiply(args, M, 4e-3);

  args.options.cast_input = OCTILE_ON;
  check(octile_linear_workspace_bound(&args, &args.workspace_bytes));
  args.workspace = allocate(args.workspace_bytes);
  multiply(args, M, 4.5e-2);

  puts("all results are right");
  return 0;
}
