/* Written against the released octile.h. Takes a rules file, and then "launch" to use the GPU. */
#include <cuda_runtime_api.h>
#include <octile.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 40, N = 256, K = 512, K_BLOCKS = K / 128 };

#define EXPECT(condition)                                                  \
  if (!(condition)) {                                                      \
    fprintf(stderr, "failed: %s (%s)\n", #condition, octile_last_error()); \
    exit(1);                                                               \
  }

static octile_cast_args cast_of(int rows, int block_rows) {
  const int scale_rows = rows / block_rows;
  return (octile_cast_args){.size = sizeof(octile_cast_args),
                            .rows = rows,
                            .cols = K,
                            .batch = 1,
                            .block_rows = block_rows,
                            .block_cols = 128,
                            .x = {NULL, K, 1, .dtype = OCTILE_FLOAT32},
                            .data = {NULL, K, 1, .dtype = OCTILE_E4M3},
                            .scale = {NULL, 1, scale_rows, .dtype = OCTILE_FLOAT32}};
}

static octile_gemm_args gemm_of(void) {
  return (octile_gemm_args){
      .size = sizeof(octile_gemm_args),
      .m = M,
      .n = N,
      .k = K,
      .batch = 1,
      .a = {NULL, NULL, K, 0, 1, M, 0, OCTILE_E4M3, 1},
      .b = {NULL, NULL, K, 0, 1, N / 128, 0, OCTILE_E4M3, 128},
      .out = {.row_stride = N, .dtype = OCTILE_FLOAT32},
      .options = {.schedule = OCTILE_SPLIT_K, .splits = 2, .raster = OCTILE_ALONG_N, .swizzle = 2}};
}

static void ask(const char* rules) {
  const int64_t last = octile_kernel_count() - 1;
  EXPECT(strlen(octile_version()) > 0 && last >= 0);
  EXPECT(strstr(octile_kernel_manifest(last), octile_kernel_name(last)));
  EXPECT(strstr(octile_kernel_manifest(last), octile_kernel_family(last)));

  /* A later library must write nothing past the end of this header's struct. */
  struct {
    octile_plan plan;
    char after[256];
  } padded = {{.size = sizeof(octile_plan)}, {0}};
  const octile_plan* plan = &padded.plan;
  octile_gemm_args args = gemm_of();
  int64_t number = -1;
  EXPECT(octile_gemm_plan(&args, &padded.plan) == OCTILE_SUCCESS);
  for (size_t i = 0; i < sizeof padded.after; ++i) EXPECT(padded.after[i] == 0);
  EXPECT(strncmp(plan->kernel, "tuned_", 6) == 0 && strcmp(plan->rule, "cost model") == 0);
  EXPECT(plan->schedule == OCTILE_SPLIT_K && plan->splits == 2 && plan->estimated_us > 0);
  EXPECT(plan->raster == OCTILE_ALONG_N && plan->swizzle == 2);
  EXPECT(octile_gemm_workspace_bound(&args, &number) == OCTILE_SUCCESS);
  EXPECT(number >= plan->workspace_bytes);
  args.k = 100;
  EXPECT(octile_gemm(&args) == OCTILE_INVALID && strstr(octile_last_error(), "100"));

  const octile_cast_args cast = cast_of(M, 1);
  const char* name = NULL;
  EXPECT(octile_cast_kernel(&cast, &name) == OCTILE_SUCCESS && strncmp(name, "cast_", 5) == 0);
  EXPECT(octile_recommended_alignment(8, 512, N, K, 0, &number) == OCTILE_SUCCESS && number > 0);
  EXPECT(octile_load_rules(rules) == OCTILE_SUCCESS && !strstr(octile_rules_warnings(), "lacks"));
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  EXPECT(cudaMalloc(&memory, bytes) == cudaSuccess);
  return memory;
}

static void quantize(const float* values, int rows, int block_rows, octile_operand* operand) {
  octile_cast_args cast = cast_of(rows, block_rows);
  const size_t bytes = sizeof(float) * rows * K;
  cast.x.data = allocate(bytes);
  operand->data = cast.data.data = allocate(rows * K);
  operand->scale = cast.scale.data = allocate(sizeof(float) * rows * K_BLOCKS);
  EXPECT(cudaMemcpy(cast.x.data, values, bytes, cudaMemcpyHostToDevice) == cudaSuccess);
  EXPECT(octile_cast(&cast) == OCTILE_SUCCESS);
}

/* Every value is 0 or its block's largest, so the casts lose nothing. */
static void launch(void) {
  static float a[M][K], b[N][K], out[M][N];
  for (int k = 0; k < K; ++k) {
    for (int row = 0; row < M; ++row) a[row][k] = (row + k) % 3 ? row + 1 : 0;
    for (int row = 0; row < N; ++row) b[row][k] = k <= 2 * row;
  }
  octile_gemm_args args = gemm_of();
  quantize(*a, M, 1, &args.a);
  quantize(*b, N, 128, &args.b);
  args.out.data = allocate(sizeof out);
  EXPECT(octile_gemm_workspace_bound(&args, &args.workspace_bytes) == OCTILE_SUCCESS);
  args.workspace = allocate(args.workspace_bytes);
  EXPECT(octile_gemm(&args) == OCTILE_SUCCESS);
  EXPECT(cudaMemcpy(out, args.out.data, sizeof out, cudaMemcpyDeviceToHost) == cudaSuccess);
  for (int row = 0; row < M; ++row) {
    for (int column = 0; column < N; ++column) {
      double sum = 0;
      for (int k = 0; k < K; ++k) sum += a[row][k] * b[column][k];
      EXPECT(out[row][column] >= 0.999 * sum && out[row][column] <= 1.001 * sum);
    }
  }
}

int main(int count, char** arguments) {
  ask(arguments[1]);
  if (count > 2) launch();
  puts(count > 2 ? "launched" : "planned");
  return 0;
}
