/* Octile: block-scaled FP8 kernels for NVIDIA Hopper.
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
  OCTILE_E8M0 = 5
} octile_dtype;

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
  OCTILE_INDICES = 2,  /* a [m, k], b [batch, n, k], out [m, n]; groups[m]: each row's group */
  OCTILE_MASKED = 3,   /* shaped as OCTILE_DENSE; groups[batch]: valid rows */
  OCTILE_K_GROUPED = 4 /* a [m, k], b [n, k], out [batch, m, n]; groups[batch]: end columns */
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

/* FP8 data, contiguous along k, with one float scale per `block_rows` x 128 block. */
typedef struct octile_operand {
  const void* data; /* the address and both strides are multiples of 16 bytes */
  const float* scale;
  int64_t row_stride;
  int64_t batch_stride;
  int64_t scale_row_stride; /* scale strides are free; (1, a multiple of 4) loads fastest */
  int64_t scale_k_stride;
  int64_t scale_batch_stride;
  int32_t dtype;      /* OCTILE_E4M3, or OCTILE_E5M2 for a */
  int32_t block_rows; /* 1 or 128 */
} octile_operand;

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
  int64_t alignment;     /* of each group's first row, for OCTILE_OFFSETS and OCTILE_INDICES */
  int64_t expected_m;    /* rows per group; only steers dispatch */
  octile_options options;
  void* workspace; /* 16-byte aligned, with any contents; not shared by calls that may overlap */
  int64_t workspace_bytes;
  void* stream;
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
 * their alignment. Without a GPU it plans for an H100 SXM. */
OCTILE_API octile_status octile_gemm_plan(const octile_gemm_args* args, octile_plan* plan);

/* A workspace size that serves these arguments at every m. */
OCTILE_API octile_status octile_gemm_workspace_bound(const octile_gemm_args* args, int64_t* bytes);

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

/* [outer, batch, rows, cols] with any strides from 0 up. It is fastest with one of the last two
 * strides 1, and the address and the other strides multiples of 16 bytes. */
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
  /* 1x128, 128x1, 128x128, 1x32 or 32x1. OCTILE_NORMALIZE: 1 by 16, 32, 64 or 128, either way. */
  int32_t block_rows, block_cols;
  octile_tensor x;     /* bfloat16, float16 or float32; overlaps no other tensor */
  octile_tensor data;  /* OCTILE_E4M3 or OCTILE_E5M2; x's type for OCTILE_NORMALIZE */
  octile_tensor scale; /* one per block, partial ones too; x's type for OCTILE_NORMALIZE */
  octile_tensor second_data, second_scale;
  const int32_t* counts; /* OCTILE_SILU_MUL_QUANTIZE: each matrix's valid rows, or NULL */
  void* stream;
} octile_cast_args;

OCTILE_API octile_status octile_cast(const octile_cast_args* args);

/* The static name of the instance that octile_cast would run, or "" for an empty cast. It needs no
 * GPU, and pointers may be NULL. */
OCTILE_API octile_status octile_cast_kernel(const octile_cast_args* args, const char** name);

#ifdef __cplusplus
}
#endif

#endif /* OCTILE_H */
