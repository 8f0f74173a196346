// The cast family: orients a cast along its contiguous dimension, picks the kernel and sizes its
// grid.
#include "families/cast.hpp"

#include <climits>
#include <cmath>
#include <utility>

#include "families/cast_instance.hpp"
#include "problem/checks.hpp"

namespace octile::cast {
namespace {

constexpr int kMaskedCtasPerSm = 64;
constexpr int kEarlyCtasPerSm = 4;
constexpr int kShiftingCtasPerSm = 16, kMostShiftingBytes = 36 * 1024;
constexpr int kLinesInBand = 16384;
// Tall tiles write longer runs, but leave SMs idle at the end of a short cast.
constexpr int kTallFromLines = 8192, kTallFromLength = 8192;
// On an H200's faster memory they are 8% slower.
constexpr double kTallUpToBytesPerUs = 4e6;

int ceil_log2(int64_t value) {
  int shift = 0;
  while ((int64_t{1} << shift) < value) ++shift;
  return shift;
}

// Matrices that follow one another row by row are one matrix, which fills its tiles better.
octile_cast_args stack_matrices(octile_cast_args a) {
  if (a.batch == 1 || a.block_rows > 1 || a.op == OCTILE_QUANTIZE_BOTH || a.counts) return a;
  octile_tensor* tensors[] = {&a.x, &a.data, &a.scale};
  for (const octile_tensor* tensor : tensors) {
    if (a.rows > 1 && tensor->batch_stride != a.rows * tensor->row_stride) return a;
  }
  for (octile_tensor* tensor : tensors) {
    if (a.rows == 1) tensor->row_stride = tensor->batch_stride;
  }
  a.rows *= std::exchange(a.batch, 1);
  return a;
}

// Treats a scale for a whole row as a repeated block scale. Only quantizing rows that are longer
// than a block needs the kernel for rows.
octile_cast_args rows_as_blocks(octile_cast_args a) {
  if (a.block_cols != kWholeRow) return a;
  a.scale.col_stride = 0;
  a.block_cols = 1 << ceil_log2(clamp<int64_t>(a.cols, 32, kLargestBlock));
  return a;
}

// Whether a tensor's columns, not its rows, should be its lines.
bool by_columns(const octile_tensor& tensor, const octile_cast_args& a) {
  if (a.rows == 1 || a.cols == 1) return a.rows > 1;
  return tensor.col_stride != 1 && tensor.row_stride == 1;
}

View oriented_view(const octile_tensor& tensor, const octile_cast_args& a, int64_t rows,
                   int64_t cols, bool columns) {
  View view = view_of(tensor, rows, cols, a.batch, a.outer);
  if (columns) std::swap(view.line_stride, view.step);
  return view;
}

Blocks blocks_of(const octile_cast_args& a, bool second, bool columns, bool input_columns) {
  const int block_rows = second ? a.block_cols : a.block_rows;
  const int block_cols = second ? a.block_rows : a.block_cols;
  return {oriented_view(second ? a.second_data : a.data, a, a.rows, a.cols, columns),
          oriented_view(second ? a.second_scale : a.scale, a, ceil_div(a.rows, block_rows),
                        ceil_div(a.cols, block_cols), columns),
          ceil_log2(columns ? block_cols : block_rows),
          ceil_log2(columns ? block_rows : block_cols), columns != input_columns};
}

// Only plain FP8 casts take blocks across the output's lines. The others ignore its strides.
void orient(const octile_cast_args& a, bool long_rows, Params& p) {
  const bool silu = a.op == OCTILE_SILU_MUL_QUANTIZE;
  const bool along =
      silu || long_rows || a.op == OCTILE_NORMALIZE || elements_per_byte(a.data.dtype) > 1;
  const bool columns = along ? a.block_rows > 1 : by_columns(a.data, a);
  const bool input_columns =
      silu || long_rows || a.op == OCTILE_DEQUANTIZE ? columns : by_columns(a.x, a);
  p.lines = input_columns ? a.cols : a.rows;
  p.length = input_columns ? a.rows : a.cols;
  p.x = oriented_view(a.x, a, a.rows, silu && !a.activation.ungated ? 2 * a.cols : a.cols,
                      input_columns);
  p.blocks[0] = blocks_of(a, false, columns, input_columns);
  p.outputs = a.op == OCTILE_QUANTIZE_BOTH ? 2 : 1;
  if (p.outputs == 2) p.blocks[1] = blocks_of(a, true, by_columns(a.second_data, a), input_columns);
}

Scaling scaling_of(const octile_cast_args& a) {
  Scaling s = {};
  s.e5m2 = a.data.dtype == OCTILE_E5M2;
  s.mx = a.scale.dtype == OCTILE_E8M0;
  const DTypeRecord& type = kDTypes[a.op == OCTILE_NORMALIZE ? OCTILE_E4M3 : a.data.dtype];
  s.largest = type.largest;
  s.ratio_mask = a.scaling == OCTILE_POW2 ? ~kMantissa : ~0u;
  const bool rceil = a.scaling == OCTILE_RCEIL || a.scaling == OCTILE_SCALING_DEFAULT;
  const uint32_t half_step = 1 << (22 - type.mantissa_bits);
  s.factor = rceil ? 1 / s.largest : 1;
  s.carry = a.scaling == OCTILE_FLOOR ? 0 : a.scaling == OCTILE_EVEN ? half_step : kMantissa;
  s.largest_exponent = rceil ? 0 : std::ilogb(type.largest);
  return s;
}

const char* variant_of(const octile_cast_args& a) {
  if (elements_per_byte(a.data.dtype) > 1) {
    return kFormats[format_of(a.data.dtype, a.block_rows * a.block_cols)].name;
  }
  if (a.op != OCTILE_DEQUANTIZE || element_bytes(a.scale.dtype) != 2) return "";
  return a.scale.dtype == OCTILE_BFLOAT16 ? "by_bfloat16" : "by_float16";
}

const Instance& select(const octile_cast_args& a, bool long_rows, const Params& p,
                       const Device& device) {
  const Blocks& out = p.blocks[0];
  const bool streams =
      a.op == OCTILE_DEQUANTIZE || (p.outputs == 1 && !out.transposed && out.line_shift == 0);
  const Kind kind = long_rows ? Kind::kRows : streams ? Kind::kStream : Kind::kTiled;
  const int op = a.op == OCTILE_QUANTIZE_BOTH ? OCTILE_QUANTIZE : a.op;
  const bool wants_tall = p.lines >= kTallFromLines && p.length >= kTallFromLength &&
                          device.memory_bytes_per_us <= kTallUpToBytesPerUs;
  const char* variant = variant_of(a);
  const Instance* found = nullptr;
  for (const Instance& instance : instances()) {
    if (instance.kind != kind || instance.op != op || instance.dtype != a.x.dtype) continue;
    if (instance.variant != variant) continue;
    if (!found || (instance.tile_lines > found->tile_lines) == wants_tall) found = &instance;
  }
  if (found) return *found;
  fail(OCTILE_UNSUPPORTED, "this build of the library lacks the instance cast_",
       long_rows ? "rows_"
       : streams ? "stream_"
                 : "tiled_",
       kCastOpNames[op], "_", variant, *variant ? "_" : "", kDTypes[a.x.dtype].name,
       kMissingInstanceRemedy);
}

int64_t matrices(const octile_cast_args& a) {
  int64_t count;
  return __builtin_mul_overflow(a.batch, larger<int64_t>(a.outer, 1), &count) ? INT64_MAX : count;
}

// Whether the lines of a kernel that streams are made of aligned runs of this many elements.
bool has_aligned_runs(const octile_cast_args& a, int run, const Params& p) {
  const int data_run = larger(run / elements_per_byte(a.data.dtype), 1);
  return p.length % run == 0 && is_aligned(p.x, a.x.dtype, run) &&
         is_aligned(p.blocks[0].data, a.data.dtype, data_run);
}

// Chooses how a kernel that streams accesses its runs, and returns log2 of the fewest lanes that
// must then share a line.
int choose_access(const octile_cast_args& a, const Instance& instance, Params& p) {
  const bool aligned = has_aligned_runs(a, instance.run, p);
  const bool along = p.blocks[0].position_shift > 0;  // else a run has many scales
  p.whole_runs = along && aligned;
  p.shifts = along && !aligned && has_aligned_runs(a, 1, p);
  return p.shifts ? ceil_log2(kTeamLanes) : 0;
}

// The shared memory in which a CTA shifts the runs of one step.
int shifting_bytes(const octile_cast_args& a, const Instance& instance) {
  const int run_bytes =
      instance.kind == Kind::kTiled ? 16 : instance.run * element_bytes(a.x.dtype);
  const int inputs = a.op == OCTILE_SILU_MUL_QUANTIZE ? 2 : 1;
  return instance.threads / kTeamLanes * inputs * slot_bytes(run_bytes);
}

// Returns the CTAs that share a row.
int shape_rows(const octile_cast_args& a, const Instance& instance, const Device& device,
               Params& p) {
  constexpr int kFewestLanesShift = 2;  // so that a row's lanes write whole sectors
  const int fewest_shift = larger(choose_access(a, instance, p), kFewestLanesShift);
  p.shifted_steps = instance.steps;
  const int thread_shift = ceil_log2(instance.threads);
  const int64_t runs = ceil_div(p.length, instance.run);
  // The fewest threads whose registers hold a row, and more of them while the card has idle SMs.
  int shift = larger(ceil_log2(ceil_div(runs, instance.steps)), fewest_shift);
  const double rows = static_cast<double>(p.lines) * matrices(a);
  while (shift < smaller(thread_shift, ceil_log2(runs)) &&
         rows * (1 << shift) < device.sm_count * instance.threads) {
    ++shift;
  }
  p.lane_shift = smaller(shift, thread_shift);
  p.raster.position_shift = p.lane_shift + ceil_log2(instance.run);
  p.raster.line_shift = thread_shift - p.lane_shift;
  p.raster.band = Divisor::of(1);
  int cluster = 1;
  for (; shift > thread_shift && 2 * cluster <= smaller(device.max_cluster, kPortableCluster);
       --shift) {
    cluster *= 2;
  }
  return cluster;
}

void shape_stream(const octile_cast_args& a, const Instance& instance, const Device& device,
                  Params& p) {
  const Blocks& out = p.blocks[0];
  const int fewest_shift = choose_access(a, instance, p);
  // A tile is a whole number of blocks wide, and as much wider as leaves few lanes idle. It stays
  // tall instead if its scales run across the lines, so that it writes whole sectors of them.
  const int run_shift = ceil_log2(instance.run), thread_shift = ceil_log2(instance.threads);
  const int narrowest = larger(out.position_shift - run_shift, fewest_shift);
  const int64_t runs = ceil_div(p.length, instance.run);
  const bool tall = a.op == OCTILE_QUANTIZE && out.scale.line_stride > 0 &&
                    out.scale.line_stride < out.scale.step;
  // A tall tile of shifted runs is a whole warp wide, so that fewer sectors are written in parts.
  p.lane_shift = larger(tall                               ? (p.shifts ? 5 : 3)
                        : a.op == OCTILE_SILU_MUL_QUANTIZE ? 6
                                                           : thread_shift,
                        narrowest);
  while (p.lane_shift > narrowest && round_up(runs, 1 << p.lane_shift) > runs + runs / 8) {
    --p.lane_shift;
  }
  p.raster.position_shift = p.lane_shift + run_shift;
  // Shifting takes many instructions. A short cast spreads them over all the threads that it can,
  // and a long one lets several steps share a thread's set-up.
  const double ctas = static_cast<double>(p.lines) * matrices(a) * runs / instance.threads;
  p.shifted_steps = 1;
  while (ctas / p.shifted_steps >= kShiftingCtasPerSm * device.sm_count &&
         2 * p.shifted_steps * shifting_bytes(a, instance) <= kMostShiftingBytes) {
    p.shifted_steps *= 2;
  }
  const int steps = p.shifts ? p.shifted_steps : instance.steps;
  p.raster.line_shift = thread_shift - p.lane_shift + ceil_log2(steps);
  p.raster.band = Divisor::of(1);
}

void shape_tiled(const octile_cast_args& a, const Instance& instance, Params& p) {
  p.whole_runs = is_aligned(p.x, a.x.dtype, 16);
  p.shifted_steps = 1;
  p.shifts = !p.whole_runs || p.lines % 16 || p.length % 16;
  for (int i = 0; i < p.outputs; ++i) p.shifts |= !is_aligned(p.blocks[i].data, a.data.dtype, 16);
  p.raster.line_shift = ceil_log2(instance.tile_lines);
  p.raster.position_shift = ceil_log2(instance.tile_length);
  // Scattered writes cost more than scattered reads, so if the only output is transposed, the CTAs
  // go in its order.
  const bool follows_output = p.outputs == 1 && p.blocks[0].transposed;
  const int64_t bands = ceil_div(p.lines, kLinesInBand);
  p.raster.band =
      Divisor::of(follows_output ? ceil_div(ceil_div(p.lines, instance.tile_lines), bands) : 1);
}

// Returns the number of CTAs.
int64_t lay_out_grid(const octile_cast_args& a, int64_t along, int sm_count, Params& p) {
  Raster& raster = p.raster;
  int64_t bands = ceil_div(p.lines, int64_t{raster.band.value} << raster.line_shift);
  const double per_band = static_cast<double>(along) * raster.band.value * matrices(a);
  if (p.counts) bands = smaller<int64_t>(bands, 1 + kMaskedCtasPerSm * sm_count / per_band);
  require_support(per_band * bands <= INT_MAX,
                  "this cast needs more than 2^31 tiles; split it into several calls");
  raster.tiles_along = Divisor::of(along);
  raster.bands = Divisor::of(bands);
  raster.batch = Divisor::of(a.batch);
  return per_band * bands;
}

}  // namespace

View view_of(const octile_tensor& tensor, int64_t rows, int64_t cols, int64_t batch,
             int64_t outer) {
  const int64_t bytes = element_bytes(tensor.dtype);
  const auto stride = [&](int64_t extent, int64_t given) { return extent > 1 ? given * bytes : 0; };
  View view = {static_cast<char*>(tensor.data),    stride(rows, tensor.row_stride),
               stride(cols, tensor.col_stride),    stride(batch, tensor.batch_stride),
               stride(outer, tensor.outer_stride), nullptr};
  view.end = view.data + (rows - 1) * view.line_stride + (cols - 1) * view.step +
             (batch - 1) * view.batch_stride + (outer - 1) * view.outer_stride + bytes;
  return view;
}

bool is_aligned(const View& view, int dtype, int count) {
  const int bytes = element_bytes(dtype);
  const int64_t offsets = reinterpret_cast<intptr_t>(view.data) | view.line_stride |
                          view.batch_stride | view.outer_stride;
  return view.step == bytes && offsets % smaller(count * bytes, 16) == 0;
}

Plan<Params> plan(const octile_cast_args& args, const Device& device) {
  const octile_cast_args a = stack_matrices(rows_as_blocks(args));
  const bool long_rows =
      args.block_cols == kWholeRow && a.op == OCTILE_QUANTIZE && a.cols > kLargestBlock;
  Params p = {};
  orient(a, long_rows, p);
  p.scaling = scaling_of(a);
  p.counts = a.counts;
  p.plain_silu = is_plain_silu(a.activation);
  p.activation = with_defaults(a.activation);
  const Instance& instance = select(a, long_rows, p, device);
  int cluster = 1;
  if (long_rows) {
    cluster = shape_rows(a, instance, device, p);
  } else if (instance.kind == Kind::kStream) {
    shape_stream(a, instance, device, p);
  } else {
    shape_tiled(a, instance, p);
  }
  p.first_wave = p.counts ? 0 : kEarlyCtasPerSm * device.sm_count;
  const int64_t along =
      long_rows ? cluster : ceil_div(p.length, int64_t{1} << p.raster.position_shift);
  const dim3 grid(lay_out_grid(a, along, device.sm_count, p));
  const int shared_bytes =
      instance.shared_bytes + (p.shifts ? p.shifted_steps * shifting_bytes(a, instance) : 0);
  return {instance.name,
          instance.kernel,
          {grid, instance.threads, shared_bytes, cluster, true, a.stream},
          p};
}

}  // namespace octile::cast
