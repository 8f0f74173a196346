/* Casts activations and three experts' weights to FP8, multiplies them dense and grouped, and
 * checks every step against the host. It needs neither Python nor PyTorch. */
#include <octile.h>

#include "common.h"

enum { M = 200, N = 256, K = 384, GROUPS = 3 };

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
  args.a = quantize_random(1, M, K, 1, *a);
  args.b = quantize_random(GROUPS, N, K, 128, **b);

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
