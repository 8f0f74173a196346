/* Runs an expert layer as one call, and checks it against a plain computation on the host. */
#include <octile.h>

#include "common.h"

enum { TOKENS = 100, TOP_K = 2, EXPERTS = 4, HIDDEN = 256, INNER = 128 };

static float x[TOKENS][HIDDEN], weights[TOKENS][TOP_K], got[TOKENS][HIDDEN], wanted[TOKENS][HIDDEN];
static float gate_up[EXPERTS][2 * INNER][HIDDEN], down[EXPERTS][HIDDEN][INNER];
static int32_t ids[TOKENS][TOP_K];

static float dot(const float* a, const float* b, int length) {
  double sum = 0;
  for (int i = 0; i < length; ++i) sum += (double)a[i] * b[i];
  return (float)sum;
}

static void add_expert_on_host(int token, int expert, float weight) {
  float activation[INNER];
  for (int i = 0; i < INNER; ++i) {
    const float gate = dot(gate_up[expert][i], x[token], HIDDEN);
    const float up = dot(gate_up[expert][INNER + i], x[token], HIDDEN);
    activation[i] = gate / (1 + expf(-gate)) * up;
  }
  for (int i = 0; i < HIDDEN; ++i) {
    wanted[token][i] += weight * dot(down[expert][i], activation, INNER);
  }
}

int main(void) {
  printf("Octile %s with %d instances\n", octile_version(), (int)octile_kernel_count());
  octile_moe_args args = {
      .size = sizeof args,
      .tokens = TOKENS,
      .top_k = TOP_K,
      .experts = EXPERTS,
      .hidden = HIDDEN,
      .inner = INNER,
      .ids_dtype = OCTILE_INT32,
      .weights_dtype = OCTILE_FLOAT32,
  };
  args.gate_up = quantize_random(EXPERTS, 2 * INNER, HIDDEN, 128, **gate_up);
  args.down = quantize_random(EXPERTS, HIDDEN, INNER, 128, **down);

  for (int token = 0; token < TOKENS; ++token) {
    for (int i = 0; i < HIDDEN; ++i) x[token][i] = 2.0f * rand() / RAND_MAX - 1;
    for (int slot = 0; slot < TOP_K; ++slot) { /* in place of a router */
      ids[token][slot] = rand() % EXPERTS;
      weights[token][slot] = 1.0f * rand() / RAND_MAX;
      add_expert_on_host(token, ids[token][slot], weights[token][slot]);
    }
  }
  args.x =
      (octile_operand){.data = upload(x, sizeof x), .row_stride = HIDDEN, .dtype = OCTILE_FLOAT32};
  args.expert_ids = upload(ids, sizeof ids);
  args.weights = upload(weights, sizeof weights);
  args.out =
      (octile_output){.data = allocate(sizeof got), .row_stride = HIDDEN, .dtype = OCTILE_FLOAT32};

  /* This workspace also serves every smaller number of tokens. */
  check(octile_moe_workspace_bound(&args, &args.workspace_bytes));
  args.workspace = allocate(args.workspace_bytes);

  check(octile_moe(&args));
  check_cuda(cudaMemcpy(got, args.out.data, sizeof got, cudaMemcpyDeviceToHost));
  /* The layer rounds x and the activation to FP8, and the host doesn't. */
  expect_close("expert layer", *got, *wanted, TOKENS * HIDDEN, 6e-2);

  puts("all results are right");
  return 0;
}
