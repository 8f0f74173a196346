/* Octile: block-scaled FP8 and 4-bit kernels for NVIDIA Hopper.
 *
 * Zero every argument struct, then set its `size` to sizeof the struct: zero is the default of
 * every optional field. Sizes and strides count elements. Calls run on the current CUDA device,
 * are thread-safe, and never allocate device memory, synchronize or compile.
 */
#ifndef OCTILE_H
#define OCTILE_H

#include <stdint.h>

#if defined(__GNUC__)
#define OCTILE_API __attribute__((visibility("default")))
#else
#define OCTILE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum octile_status {
  OCTILE_SUCCESS = 0,
  OCTILE_INVALID = 1,     /* the arguments break the interface's rules */
  OCTILE_UNSUPPORTED = 2, /* valid, but this card or this build of the library cannot run it */
  OCTILE_CUDA_ERROR = 3,
  OCTILE_INTERNAL_ERROR = 4
} octile_status;

typedef enum octile_dtype {
  OCTILE_BFLOAT16 = 0,
  OCTILE_FLOAT16 = 1,
  OCTILE_FLOAT32 = 2,
  OCTILE_E4M3 = 3,
  OCTILE_E5M2 = 4,
  OCTILE_E8M0 = 5,
  OCTILE_INT32 = 6,
  OCTILE_INT64 = 7,
  OCTILE_E2M1 = 8, /* two to a byte, the even one in the low nibble; its strides count bytes */
  OCTILE_UINT4 = 9 /* likewise */
} octile_dtype;

/* The CUDA version that built the library, as 1000 * major + 10 * minor. The driver must be for
 * that major version or a later one. */
OCTILE_API int32_t octile_cuda_version(void);
/* The message of this thread's last failed call, valid until its next one. */
OCTILE_API const char* octile_last_error(void);
OCTILE_API const char* octile_version(void);

/* ---- Instances ---- */

OCTILE_API int64_t octile_kernel_count(void);
/* These return static strings, or NULL for an index out of range. */
OCTILE_API const char* octile_kernel_name(int64_t index);
OCTILE_API const char* octile_kernel_family(int64_t index);
/* The instance's entry in the manifest, as a JSON object. */
OCTILE_API const char* octile_kernel_manifest(int64_t index);

/* ---- GEMM: out = a * transpose(b) ---- */

typedef enum octile_layout {
  OCTILE_DENSE = 0,    /* a [batch, m, k], b [batch, n, k], out [batch, m, n] */
  OCTILE_OFFSETS = 1,  /* a [m, k], b [batch, n, k], out [m, n]; groups[batch]: end rows */
  OCTILE_INDICES = 2,  /* shaped as OCTILE_OFFSETS; groups[m]: each row's group, in any order */
  OCTILE_MASKED = 3,   /* shaped as OCTILE_DENSE; groups[batch]: valid rows */
  OCTILE_K_GROUPED = 4 /* a [m, k], b [n, k], out [batch, m, n]; groups[batch]: any end columns */
} octile_layout;

typedef enum octile_schedule {
  OCTILE_SCHEDULE_AUTO = 0,
  OCTILE_DATA_PARALLEL = 1,
  OCTILE_SPLIT_K = 2,
  OCTILE_STREAM_K = 3
} octile_schedule;

typedef enum octile_raster {
  OCTILE_RASTER_HEURISTIC = 0,
  OCTILE_ALONG_M = 1,
  OCTILE_ALONG_N = 2
} octile_raster;

typedef enum octile_switch { OCTILE_AUTO = 0, OCTILE_ON = 1, OCTILE_OFF = 2 } octile_switch;

/* Data that is contiguous along k, with one scale per block: by default a float for each
 * `block_rows` x 128. A stride of 0 repeats a scale, as for one a row or one a tensor. */
typedef struct octile_operand {
  const void* data; /* the address and both strides are multiples of 16 bytes */
  const float* scale;
  int64_t row_stride;
  int64_t batch_stride;
  int64_t scale_row_stride; /* scale strides are free; (1, a multiple of 4) loads fastest */
  int64_t scale_k_stride;
  int64_t scale_batch_stride;
  int32_t dtype;      /* OCTILE_E4M3; OCTILE_E5M2 for a; OCTILE_E2M1 or OCTILE_UINT4 for b */
  int32_t block_rows; /* 1; in FP8 and MX it may also be the format's block_cols */
  /* INT4 is (code - zero_point) * scale. The zero points have the scales' strides. NULL means 8. */
  const uint8_t* zero_point;
  /* NVFP4 is element * scale * global_scale, with one of the last for each row. NULL means 1. */
  const float* global_scale;
  int64_t global_scale_row_stride, global_scale_batch_stride; /* either may be 0 */
  /* Leave these two 0. octile_pack sets them for 4-bit weights. */
  const uint8_t* row_exponent;
  int64_t row_exponent_batch_stride;
} octile_operand;

typedef enum octile_scale_type {
  OCTILE_SCALES_FLOAT32 = 0,
  OCTILE_SCALES_BFLOAT16 = 1,
  OCTILE_SCALES_FLOAT16 = 2,
  OCTILE_SCALES_E8M0 = 3, /* byte b is 2^(b - 127), and 255 is NaN */
  OCTILE_SCALES_E4M3 = 4  /* NVFP4's */
} octile_scale_type;

/* An operand's scales, where they are not floats over 128 columns. Cast its `scale` pointer. */
typedef struct octile_format {
  int32_t scale_type; /* an octile_scale_type */
  /* 0 means 128. FP8: 128. MX: 32. NVFP4: 16. INT4: 32, 64, 128, or -1 for whole rows. */
  int32_t block_cols;
  /* Leave it 0. octile_pack sets it for 4-bit weights, which then have a layout of its own. */
  int64_t scale_block_stride;
} octile_format;

typedef struct octile_output {
  void* data; /* contiguous along n */
  int64_t row_stride;
  int64_t batch_stride;
  int32_t dtype;      /* OCTILE_BFLOAT16, OCTILE_FLOAT16 or OCTILE_FLOAT32 */
  int32_t accumulate; /* nonzero adds into what `data` holds */
} octile_output;

typedef struct octile_options {
  const char* kernel;      /* forces an instance by name */
  int32_t schedule;        /* an octile_schedule */
  int32_t splits;          /* parts of k; under OCTILE_STREAM_K, the most CTAs for each tile */
  int32_t raster;          /* an octile_raster */
  int32_t swizzle;         /* tiles across a band of the raster */
  int32_t sm_limit;        /* the most SMs to occupy */
  int32_t pdl;             /* an octile_switch: programmatic dependent launch */
  int32_t constant_b;      /* a promise that no work in the stream writes b or its scales */
  int32_t batch_invariant; /* a row's bits depend neither on the other rows nor on m */
  /* An octile_switch: whether a 4-bit weight may multiply the input in FP8, where that is faster.
   * OCTILE_AUTO allows it only for MXFP4, on many rows. */
  int32_t cast_input;
  int32_t reserved;
} octile_options;

typedef struct octile_gemm_args {
  int64_t size;
  int64_t m, n, k;
  int64_t batch; /* matrices or groups: 1 for a plain product, and 0 is an empty one */
  octile_operand a, b;
  octile_output out;
  const void* bias;      /* n contiguous values, or NULL; OCTILE_DENSE only */
  int32_t bias_dtype;    /* one of the output types */
  int32_t layout;        /* an octile_layout */
  const int32_t* groups; /* device memory, never read by the host */
  int64_t alignment;     /* of groups' first rows; under OCTILE_INDICES it only affects speed */
  int64_t expected_m;    /* rows per group; only steers dispatch */
  octile_options options;
  void* workspace; /* 16-byte aligned, with any contents; not shared by calls that may overlap */
  int64_t workspace_bytes;
  void* stream;
  octile_format a_format, b_format;
} octile_gemm_args;

typedef struct octile_plan {
  int64_t size;
  const char* kernel; /* static */
  int32_t schedule, splits, raster, swizzle;
  int64_t workspace_bytes;
  double estimated_us;
  char rule[64];    /* what made the choice */
  char reason[256]; /* and why */
} octile_plan;

OCTILE_API octile_status octile_gemm(const octile_gemm_args* args);

/* What octile_gemm would run, and the workspace it needs. Pointers may be NULL and count only by
 * their alignment. The stream counts if it is a green context's, which has fewer SMs. Without a
 * GPU it plans for an H100 SXM. */
OCTILE_API octile_status octile_gemm_plan(const octile_gemm_args* args, octile_plan* plan);

/* A workspace size that serves these arguments at every m, on every stream. An MX `a` is folded
 * into the workspace, so with one it serves every m up to this one. */
OCTILE_API octile_status octile_gemm_workspace_bound(const octile_gemm_args* args, int64_t* bytes);

/* A linear layer: the 1x128 cast of `a` to e4m3 in the workspace, and then octile_gemm on it. `a`
 * is bfloat16, float16 or float32, and needs only data, row_stride and dtype. The layout is
 * OCTILE_DENSE, with a batch of 1. The bound serves every m up to this one.
 * A packed 4-bit b multiplies a 16-bit `a` whose rows start on 16 bytes as options.cast_input says.
 * INT4 and NVFP4 run only so. */
OCTILE_API octile_status octile_linear(const octile_gemm_args* args);
OCTILE_API octile_status octile_linear_plan(const octile_gemm_args* args, octile_plan* plan);
OCTILE_API octile_status octile_linear_workspace_bound(const octile_gemm_args* args,
                                                       int64_t* bytes);

/* Reads a file of measured rules, which then come before the built-in ones. It replaces the file
 * loaded before, or the one that OCTILE_RULES named when the library was loaded; NULL drops it.
 * Plans and their workspace sizes may change. On failure the rules stay as they were. */
OCTILE_API octile_status octile_load_rules(const char* path);

/* Which loaded or built-in rules the current device ignores, and why: a line each, or "". The text
 * is valid until this thread calls the function again. */
OCTILE_API const char* octile_rules_warnings(void);

/* The group alignment that runs fastest; `psum` selects OCTILE_OFFSETS over OCTILE_INDICES. */
OCTILE_API octile_status octile_recommended_alignment(int64_t num_groups, int64_t expected_m,
                                                      int64_t n, int64_t k, int32_t psum,
                                                      int64_t* alignment);

/* ---- Planning before CUDA starts, so that the process may still fork ---- */

/* What plans depend on. */
typedef struct octile_card {
  int64_t size;
  int32_t sm_count;
  int32_t max_cluster;        /* of CTAs that each take a whole SM: 1 to 8 */
  double memory_bytes_per_us; /* at the peak */
  char name[256];
} octile_card;

/* The card that plans are for. Like a plan, it starts CUDA unless a card is assumed. */
OCTILE_API octile_status octile_describe_card(octile_card* card);

/* Until this process starts CUDA, the calls that need no GPU answer for `card`, and don't start it.
 * Another process may have described the card. NULL stands for an H100 SXM. */
OCTILE_API octile_status octile_assume_card(const octile_card* card);

/* ---- Packing: weights in the form that runs fastest, once at load time ---- */

typedef struct octile_pack_args {
  int64_t size;
  int64_t rows, k, batch;
  octile_operand weight; /* as a GEMM's b */
  octile_format format;
  /* MXFP8 keeps a scale for each 1 x 128 if this is nonzero or worst_error is NULL. Otherwise it
   * gets one a row, which is faster but may change rows, so the caller must check worst_error. */
  int32_t keep_blocks;
  int32_t reserved;
  void* data; /* these two are 16-byte aligned; octile_pack_bytes sizes them for either form */
  void* scale;
  /* NULL, or a float in device memory that is raised to the largest relative L2 change of a row */
  float* worst_error;
  void* stream;
  /* Leave these NULL, and a 4-bit weight's zero points and row exponents follow its scales in
   * `scale`. Otherwise they go here, on 16 bytes, and octile_pack_bytes leaves them out. */
  void* zero_point;   /* a byte for each packed scale */
  void* row_exponent; /* INT4 and NVFP4: a byte for each row, with `rows` rounded up to 16 */
} octile_pack_args;

/* FP8 with blocks of 128 keeps the weight's data, and gets 0 bytes for it. The zero points count by
 * whether they are NULL. It needs no GPU. */
OCTILE_API octile_status octile_pack_bytes(const octile_pack_args* args, int64_t* data_bytes,
                                           int64_t* scale_bytes);

/* Fills `packed` and `format` with what to pass in the weight's place. It is no stored format. A
 * global_scale is not copied, and must stay. Rows of INT4 and NVFP4 need start only on 4 bytes. */
OCTILE_API octile_status octile_pack(const octile_pack_args* args, octile_operand* packed,
                                     octile_format* format);

/* ---- Activations: f(gate) * (up + up_offset), or f alone ---- */

typedef enum octile_activation_kind {
  OCTILE_SILU = 0, /* f = gate * sigmoid(alpha * gate) */
  OCTILE_GELU = 1,
  OCTILE_GELU_TANH = 2,
  OCTILE_SITU = 3, /* f = a * tanh(gate / a) * sigmoid(gate), and up becomes b * tanh(up / b) */
  OCTILE_RELU2 = 4 /* f = max(gate, 0)^2 */
} octile_activation_kind;

/* All zeros is plain SiLU. */
typedef struct octile_activation {
  int32_t kind; /* an octile_activation_kind */
  float alpha;  /* OCTILE_SILU only; 0 counts as 1 */
  float limit;  /* unless 0, first gate = min(gate, limit) and up = clamp(up, -limit, limit) */
  float up_offset;
  float gate_soft_limit, up_soft_limit; /* OCTILE_SITU's a and b; a b of 0 leaves up as it is */
  /* Nonzero gives f(gate) alone. There is no up then, so the sizes that this header gives as
   * 2 * inner or 2 * cols are inner and cols. */
  int32_t ungated;
  int32_t reserved;
} octile_activation;

/* octile_linear on a packed 4-bit b and an `a` of 16 bits, with the activation in the epilogue.
 * n counts b's rows, the gate's first, and is a multiple of 32; `out` has n / 2 columns and no
 * `accumulate`. If the activation is ungated, n is a multiple of 16, and `out` has n columns. */
OCTILE_API octile_status octile_activated_linear(const octile_gemm_args* args,
                                                 const octile_activation* activation);
OCTILE_API octile_status octile_activated_linear_plan(const octile_gemm_args* args,
                                                      const octile_activation* activation,
                                                      octile_plan* plan);

/* ---- Casts ---- */

typedef enum octile_cast_op {
  OCTILE_QUANTIZE = 0,          /* x to data and scale */
  OCTILE_QUANTIZE_BOTH = 1,     /* also to second_data and second_scale, by the transposed block */
  OCTILE_SILU_MUL_QUANTIZE = 2, /* x has 2 * cols columns, the gate's first; block 1x128 */
  OCTILE_DEQUANTIZE = 3,        /* data and scale to x */
  OCTILE_NORMALIZE = 4          /* data = x / its block's largest magnitude, which scale gets */
} octile_cast_op;

typedef enum octile_scaling {
  OCTILE_SCALING_DEFAULT = 0, /* OCTILE_AMAX, or OCTILE_RCEIL for blocks of 32 */
  OCTILE_AMAX = 1,            /* blocks of 128, with OCTILE_FLOAT32 scales */
  OCTILE_POW2 = 2,
  OCTILE_RCEIL = 3, /* blocks of 32, with OCTILE_E8M0 scales */
  OCTILE_FLOOR = 4,
  OCTILE_CEIL = 5,
  OCTILE_EVEN = 6
} octile_scaling;

/* [outer, batch, rows, cols] with strides from 0 up. An output must not overlap itself or another
 * tensor. Access is fastest if row_stride or col_stride is 1, and the address and the other strides
 * are multiples of 16 bytes. */
typedef struct octile_tensor {
  void* data;
  int64_t row_stride, col_stride, batch_stride, outer_stride;
  int32_t dtype; /* an octile_dtype */
  int32_t reserved;
} octile_tensor;

typedef struct octile_cast_args {
  int64_t size;
  int64_t rows, cols; /* of data */
  int64_t batch;      /* matrices: 1 for a plain one, and 0 is an empty cast */
  int64_t outer;      /* batches, for a second leading dimension; 0 counts as 1 */
  int32_t op;         /* an octile_cast_op */
  int32_t scaling;    /* an octile_scaling */
  /* 1x128, 128x1, 128x128, 1x32, 32x1, or 1 by -1 for whole rows; OCTILE_DEQUANTIZE also takes
   * 32x32. OCTILE_NORMALIZE: 1 by 16, 32, 64 or 128, either way. */
  int32_t block_rows, block_cols;
  octile_tensor x;     /* bfloat16, float16 or float32 */
  octile_tensor data;  /* FP8, or OCTILE_E2M1 in blocks of 32; x's type for OCTILE_NORMALIZE */
  octile_tensor scale; /* one per block, partial ones too; x's type for OCTILE_NORMALIZE */
  octile_tensor second_data, second_scale;
  const int32_t* counts; /* OCTILE_SILU_MUL_QUANTIZE: each matrix's valid rows, or NULL */
  void* stream;
  octile_activation activation; /* OCTILE_SILU_MUL_QUANTIZE only */
} octile_cast_args;

OCTILE_API octile_status octile_cast(const octile_cast_args* args);

/* The static name of the instance that octile_cast would run, or "" for an empty cast. It needs no
 * GPU, and pointers may be NULL. */
OCTILE_API octile_status octile_cast_kernel(const octile_cast_args* args, const char** name);

/* The 1x128 cast to e4m3 of x / sqrt(mean(x * x) + eps) * weight along each row, in float32 and one
 * launch. With a residual it first does residual += x, and normalizes that sum as it was stored. */
typedef struct octile_rms_norm_args {
  int64_t size;
  int64_t rows, cols, batch, outer; /* as in octile_cast_args; at most 2^30 rows in all */
  int32_t scaling;                  /* OCTILE_AMAX, which 0 also means, or OCTILE_POW2 */
  float eps;                        /* from 0 up; it has no default */
  octile_tensor x;                  /* bfloat16, float16 or float32, as are the next two */
  octile_tensor weight;             /* [cols]: of its strides only col_stride counts */
  octile_tensor residual;           /* shaped as x; with NULL data there is none */
  octile_tensor data, scale;        /* OCTILE_E4M3, and one OCTILE_FLOAT32 per block */
  void* stream;
} octile_rms_norm_args;

/* What it writes (residual, data and scale) overlaps neither itself nor another tensor. */
OCTILE_API octile_status octile_rms_norm_quantize(const octile_rms_norm_args* args);

/* As octile_cast_kernel. The residual counts by whether its data is NULL. */
OCTILE_API octile_status octile_rms_norm_kernel(const octile_rms_norm_args* args,
                                                const char** name);

/* ---- The expert layer ---- */

/* For token t, out[t] is the sum over slots s, with e = expert_ids[t, s], of
 *   weights[t, s] * (down[e] * activation(gate_up[e] * x[t] + gate_up_bias[e]) + down_bias[e]).
 * An id out of range adds nothing. Arrays that have no strides here are contiguous. */
typedef struct octile_moe_args {
  int64_t size;
  int64_t tokens, top_k, experts;
  int64_t hidden, inner; /* multiples of 16 */
  /* [tokens, hidden] in bfloat16, float16 or float32, which needs only data, row_stride and dtype;
   * or in FP8 with block_rows = 1. Rows start on 16 bytes. */
  octile_operand x;
  octile_operand gate_up; /* [experts, 2 * inner, hidden], the gate's rows first */
  octile_operand down;    /* [experts, hidden, inner] */
  const void* expert_ids; /* [tokens, top_k] */
  const void* weights;    /* [tokens, top_k] */
  int32_t ids_dtype;      /* OCTILE_INT32 or OCTILE_INT64 */
  int32_t weights_dtype;  /* this and the biases' are output types */
  /* NULL, or for each of `all_experts` ids its index in gate_up and down, or -1 */
  const int32_t* expert_map;
  int64_t all_experts;
  const void* gate_up_bias; /* [experts, 2 * inner], or NULL */
  const void* down_bias;    /* [experts, hidden], or NULL */
  int32_t gate_up_bias_dtype, down_bias_dtype;
  octile_activation activation;
  /* [tokens, hidden]. It may be x itself, and overlaps nothing else. */
  octile_output out;
  octile_options options;   /* its kernel, schedule and splits are the first GEMM's */
  const char* down_kernel;  /* forces the second GEMM's instance */
  int32_t down_splits;      /* and its parts of k */
  int32_t weights_on_input; /* nonzero multiplies x[t] by the weight, and not the result */
  void* workspace;          /* as in octile_gemm_args */
  int64_t workspace_bytes;
  void* stream;
  octile_format gate_up_format, down_format;
} octile_moe_args;

typedef struct octile_layer_plan {
  int64_t size;
  const char* kernel;      /* of the first GEMM; static, and "" if there is nothing to multiply */
  const char* down_kernel; /* of the second */
  int32_t splits, down_splits;
  int32_t fuses_activation; /* the activation and its cast take no launch of their own */
  int32_t gathers;          /* the first GEMM reads tokens where they lie, with no sorted copy */
  int64_t chunk_tokens;     /* the layer runs on this many tokens at a time */
  int64_t launches;         /* of all chunks */
  int64_t workspace_bytes;
  double estimated_us;
  char rule[64];
  char reason[256];
} octile_layer_plan;

/* The most tokens in a chunk. Past it the workspace stops growing. */
#define OCTILE_MOE_CHUNK_TOKENS 16384

OCTILE_API octile_status octile_moe(const octile_moe_args* args);

/* What octile_moe would run, and the workspace it needs; as octile_gemm_plan. The biases and
 * expert_map count by whether they are NULL. */
OCTILE_API octile_status octile_moe_plan(const octile_moe_args* args, octile_layer_plan* plan);

/* A workspace size that serves these arguments at every number of tokens up to `tokens`. */
OCTILE_API octile_status octile_moe_workspace_bound(const octile_moe_args* args, int64_t* bytes);

/* ---- The router: each token's experts and their weights ---- */

typedef enum octile_scoring {
  OCTILE_SOFTMAX = 0,
  OCTILE_SIGMOID = 1,
  OCTILE_SQRTSOFTPLUS = 2
} octile_scoring;

/* A token's scores are scoring(router * x[t] + bias), in float32. Its experts are the top_k by
 * score + selection_bias, best first; ties go to the lower id, and NaN counts as the best. Their
 * weights are their scores, times `scale`. The results are what octile_moe takes. */
typedef struct octile_select_experts_args {
  int64_t size;
  int64_t tokens, top_k, experts;
  int64_t hidden;     /* a multiple of 8 */
  const void* x;      /* [tokens, hidden], contiguous along hidden; rows start on 16 bytes */
  const void* router; /* [experts, hidden], likewise */
  int64_t x_row_stride, router_row_stride;
  int32_t x_dtype, router_dtype; /* these and the other dtypes are output types */
  const void* bias;              /* contiguous [experts], or NULL */
  const void* selection_bias;    /* likewise */
  int32_t bias_dtype, selection_bias_dtype;
  int32_t scoring;     /* an octile_scoring */
  int32_t renormalize; /* nonzero divides a token's weights by their sum, before `scale` */
  float scale;         /* 0 counts as 1 */
  /* Unless 0, the experts form `groups` equal runs, and only the best `top_groups` are chosen from.
   * A group counts by its best score, or with a selection_bias by the sum of its best two. */
  int32_t groups, top_groups;
  int32_t batch_invariant; /* as in octile_options */
  /* NULL, or a byte for each token. Where it isn't 0, the ids are -1 and the weights 0. */
  const uint8_t* is_padding;
  int32_t* expert_ids; /* contiguous [tokens, top_k] */
  float* weights;      /* likewise */
  /* With a norm_weight, `normed` and the router get x / sqrt(mean(x * x) + eps) * norm_weight; with
   * 0 experts and top_k, only that runs. A residual first gets += x, and is then what is normed. */
  const void* norm_weight; /* contiguous [hidden], on 16 bytes; or NULL */
  int32_t norm_weight_dtype;
  float eps;
  void* residual; /* these two have x's shape and type, and their rows start on 16 bytes */
  void* normed;
  int64_t residual_row_stride, normed_row_stride;
  const char* kernel; /* forces the product's instance by name */
  void* workspace;    /* as in octile_gemm_args */
  int64_t workspace_bytes;
  void* stream;
} octile_select_experts_args;

/* What it writes overlaps nothing else. */
OCTILE_API octile_status octile_select_experts(const octile_select_experts_args* args);

/* The same for a layer whose weights end in up to 32 shared experts, which every token takes.
 * expert_ids and weights are then [tokens, top_k + shared_experts], and each row ends in the ids
 * from `experts` on, with weights of 1. The plan and the workspace are octile_select_experts'. */
OCTILE_API octile_status octile_select_with_shared_experts(const octile_select_experts_args* args,
                                                           int32_t shared_experts);

/* As octile_gemm_plan, but it gives only the kernel, the splits and the workspace. The norm_weight
 * and the residual count by whether they are NULL. */
OCTILE_API octile_status octile_select_experts_plan(const octile_select_experts_args* args,
                                                    octile_plan* plan);

/* A workspace size that serves these arguments at every number of tokens up to `tokens`. */
OCTILE_API octile_status
octile_select_experts_workspace_bound(const octile_select_experts_args* args, int64_t* bytes);

/* ---- Routing and combining, for layers built from grouped GEMMs ---- */

#define OCTILE_MOST_EXPERTS 16384

/* Gives each of a router's choices a row of a grouped operand, by expert and then by token. A
 * choice is dropped if its id is out of range, or if earlier tokens have filled its expert's
 * capacity. All arrays are contiguous, and none overlaps another. */
typedef struct octile_route_args {
  int64_t size;
  int64_t tokens, top_k, experts;
  const void* expert_ids; /* [tokens, top_k] */
  int32_t ids_dtype;      /* OCTILE_INT32 or OCTILE_INT64 */
  int32_t layout;         /* OCTILE_OFFSETS, OCTILE_INDICES or OCTILE_MASKED */
  int64_t alignment;      /* as in octile_gemm_args */
  /* OCTILE_MASKED: rows for each expert. 0 gives `tokens` rows and drops nothing: where an expert
   * would overflow, the choices of a token that names it more than once share one row. */
  int64_t capacity;
  int32_t* groups;     /* for octile_gemm_args: [experts], or one a row for OCTILE_INDICES */
  int64_t* rows;       /* [tokens, top_k]: each choice's row, or -1 if it was dropped */
  int64_t* row_tokens; /* each row's token, or 0 for padding */
  void* stream;
} octile_route_args;

OCTILE_API octile_status octile_route(const octile_route_args* args);

/* The operand's rows, padding included. It needs no GPU, and pointers may be NULL. */
OCTILE_API octile_status octile_route_rows(const octile_route_args* args, int64_t* rows);

/* out[t] is the sum over slots s of weights[t, s] * y[rows[t, s]], in float32 and in the order of
 * the slots. A row outside y adds nothing. */
typedef struct octile_combine_args {
  int64_t size;
  int64_t tokens, top_k, cols;
  const void* y; /* [y_rows, cols], contiguous along cols */
  int64_t y_rows, y_row_stride;
  const int64_t* rows;            /* [tokens, top_k], contiguous */
  const void* weights;            /* likewise */
  int32_t y_dtype, weights_dtype; /* output types */
  octile_output out;              /* [tokens, cols], apart from y */
  void* stream;
} octile_combine_args;

OCTILE_API octile_status octile_combine(const octile_combine_args* args);

/* ---- Training: a frozen weight in the form that its input's gradient needs ---- */

/* The values of a packed 4-bit weight, computed in float32 and rounded to out_dtype. */
typedef struct octile_dequantize_packed_args {
  int64_t size;
  int64_t rows, k, batch;
  octile_operand weight; /* these two as octile_pack gave them */
  octile_format format;
  void* out;                   /* contiguous [batch, rows, k], on 16 bytes */
  int32_t out_dtype, reserved; /* an output type */
  void* stream;
} octile_dequantize_packed_args;

OCTILE_API octile_status octile_dequantize_packed(const octile_dequantize_packed_args* args);

/* The transposes of FP8 matrices, with zeros that pad each new row to a multiple of 16. */
typedef struct octile_transpose_args {
  int64_t size;
  int64_t rows, cols, batch; /* cols is a multiple of 16 */
  const void* data;          /* the address and both strides are multiples of 16 bytes */
  int64_t row_stride, batch_stride;
  void* out; /* contiguous [batch, cols, rows rounded up to 16], on 16 bytes */
  void* stream;
} octile_transpose_args;

OCTILE_API octile_status octile_transpose(const octile_transpose_args* args);

/* ---- Training experts ----
 *
 * These work on rows that are sorted by expert, with groups that start on multiples of 128.
 * `row_choices` has each row's choice, token * top_k + slot; one out of range marks padding, which
 * is cast as zeros. Where a multiple of 128 is padding, those 128 rows are left unwritten. */

/* A matrix [rows, cols] and its transpose, each in contiguous e4m3 with 1x128 blocks. Data starts
 * on 16 bytes, and where it is NULL that cast is left out. */
typedef struct octile_both_casts {
  void* data;
  float* scale; /* [blocks, rows] */
  void* transposed_data;
  float* transposed_scale; /* [rows / 128, cols] */
} octile_both_casts;

/* Casts x[row_choices[r] / top_k] as row r. */
typedef struct octile_gather_args {
  int64_t size;
  int64_t rows, cols; /* multiples of 128 and of 16 */
  int64_t tokens, top_k;
  const int64_t* row_choices;
  const void* x; /* [tokens, cols], contiguous along cols; rows start on 16 bytes */
  int64_t x_row_stride;
  int32_t x_dtype; /* an output type */
  /* Nonzero writes a row of out.data and out.scale at its choice. They then have tokens * top_k
   * rows, and the scales' blocks lie that many apart, rounded up to 4. */
  int32_t by_choice;
  octile_both_casts out;
  void* stream;
  float* column_sums;  /* NULL, or [rows / 128, cols]: the sum of each 128 rows, before the cast */
  const void* weights; /* NULL, or [tokens, top_k]: each row's factor in those sums */
  int32_t weights_dtype, reserved; /* an output type */
} octile_gather_args;

OCTILE_API octile_status octile_gather_quantize(const octile_gather_args* args);

/* The first half of the forward pass in one launch. For row r of expert e it stores
 * product[r] = gate_up[e] * x[row_tokens[r]] + bias[e], and the cast of that product's activation.
 * Padding counts as its expert's rows here. If ungated, it stores only the product.
 *
 * With NULL `ends` and `row_tokens`, one expert and rows = tokens, it is a dense layer's first
 * half. Then `rows` is free, `product` may be NULL, gate_up may have a scale for each row, and the
 * scales' blocks lie `rows` apart, rounded up to 4. */
typedef struct octile_gate_up_args {
  int64_t size;
  int64_t rows, tokens, experts; /* rows is a multiple of 128 */
  int64_t hidden, inner;         /* multiples of 16 and of 64; if ungated, both of 16 */
  octile_operand x;              /* e4m3 [tokens, hidden] with block_rows = 1, within 2^31 bytes */
  octile_operand gate_up;        /* e4m3 [experts, 2 * inner, hidden] with block_rows = 128 */
  const int32_t* ends;           /* as for OCTILE_OFFSETS, with no alignment */
  const int32_t* row_tokens;     /* [rows]; up to the last end, all must be in range */
  const float* bias;             /* NULL, or contiguous [experts, 2 * inner] */
  octile_activation activation;  /* ungated: inner for 2 * inner, and NULL bias, data and scale */
  void* product;                 /* contiguous bfloat16 [rows, 2 * inner], on 16 bytes */
  void* data;                    /* contiguous e4m3 [rows, inner], on 16 bytes */
  float* scale;                  /* [blocks, rows] */
  octile_options options;
  void* stream;
} octile_gate_up_args;

OCTILE_API octile_status octile_gate_up(const octile_gate_up_args* args);

/* Finishes a grouped product in place, for rows in any order: y[r] += bias[row_groups[r]]. A row
 * whose group is out of range becomes zeros, also without a bias. */
typedef struct octile_group_bias_args {
  int64_t size;
  int64_t rows, cols, groups; /* cols is a multiple of 16 */
  const int32_t* row_groups;
  const float* bias;         /* NULL, or contiguous [groups, cols], on 16 bytes */
  void* y;                   /* contiguous [rows, cols], on 16 bytes */
  int32_t y_dtype, reserved; /* an output type */
  void* stream;
} octile_group_bias_args;

OCTILE_API octile_status octile_add_group_bias(const octile_group_bias_args* args);

/* The backward pass of weights[choice] * activation(gate_up[r]) for each row r. Without a gate,
 * read `inner` for each `2 * inner`. */
typedef struct octile_activation_gradient_args {
  int64_t size;
  int64_t rows, inner; /* multiples of 128 and of 16 */
  int64_t choices;
  const int64_t* row_choices;
  const void* gate_up;  /* contiguous bfloat16 [rows, 2 * inner], the gate's columns first */
  const void* gradient; /* contiguous bfloat16 [rows, inner] */
  const void* weights;  /* [choices] */
  int32_t weights_dtype, reserved; /* an output type */
  octile_activation activation;
  octile_both_casts gate_up_gradient; /* [rows, 2 * inner] */
  octile_both_casts weighted;         /* [rows, inner]: the weight times the activation */
  /* NULL, or [blocks of inner, choices], whose columns sum to the weights' gradients. A choice that
   * has no row is left unwritten. */
  float* weight_gradients;
  void* stream;
  float* column_sums; /* NULL, or [rows / 128, 2 * inner]: of each 128 rows of gate_up's gradient */
} octile_activation_gradient_args;

OCTILE_API octile_status octile_activation_gradient(const octile_activation_gradient_args* args);

#ifdef __cplusplus
}
#endif

#endif /* OCTILE_H */
