#include "catalog/decoders.cuh"
#include "host/device.hpp"
#include "launch/convert.hpp"
#include "octile/cast/numerics.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/warp.cuh"

namespace octile {
namespace {

constexpr int kWarps = 8, kRun = 16, kStep = 32 * kRun, kInFlight = 4;
constexpr int kSpan = kInFlight * kStep;  // columns that a warp folds at once
constexpr int kNanExponent = 1 << 20;

struct Params {
  Fold fold;
  Scales scales;
  Divisor spans, rows;
  unsigned warps;
};

// FP8 values times 2^(exponent - 127).
struct MxRun {
  cast::Run<uint8_t, kRun> elements = {};
  int exponent = 0;
};

// A warp's row. Lanes take runs side by side.
template <class Format>
struct Row {
  const Params& p;
  uint32_t matrix, row;

  OCTILE_DEVICE bool is_e5m2() const { return p.fold.from.dtype == OCTILE_E5M2; }

  OCTILE_DEVICE MxRun load(int k) const {
    MxRun run;
    if (k >= p.fold.k) return run;
    const octile_operand& from = p.fold.from;
    const char* data =
        static_cast<const char*>(from.data) + matrix * from.batch_stride + row * from.row_stride;
    const char* word = p.scales.of_row(matrix, row) + k / 128 * p.scales.k_stride;
    Format::load_run(data, k, p.scales.are_packed(), run.elements.words);
    run.exponent = Format::run_exponent(p.scales, word, k / kMxBlock % 4);
    return run;
  }

  // Returns the exponent of the smallest scale under which the run still fits FP8.
  OCTILE_DEVICE int decode(MxRun run, float (&values)[kRun]) const {
    Format::run_to_fp8(p.scales.are_packed(), run.elements.words);
    cast::decode(run.elements, is_e5m2(), values);
    const float amax = cast::largest_magnitude(values);
    if (run.exponent == kE8m0Nan || !(amax < INFINITY)) return kNanExponent;
    // Both types' largest value is 1.75 times a power of two.
    const int power = (__float_as_uint(amax) + 0x1fffff) >> 23;
    return amax == 0 ? 0 : larger(run.exponent + power - 127 - (is_e5m2() ? 15 : 8), 0);
  }

  // Stores the run under the scale 2^(exponent - 127). Returns the squares of its change and of
  // itself.
  OCTILE_DEVICE float2 store(int k, const MxRun& run, float (&values)[kRun], int exponent) const {
    const float factor = power_of_two(clamp(run.exponent - exponent, -126, 126));
#pragma unroll
    for (float& value : values) value *= factor;
    const auto folded = cast::encode(values, is_e5m2());
    const octile_operand& to = p.fold.to;
    if (k >= p.fold.k) return {};
    char* data = static_cast<char*>(const_cast<void*>(to.data)) + matrix * to.batch_stride +
                 row * to.row_stride;
    store_words<4>(data + k, folded.words);
    if (to.scale_k_stride ? k % 128 == 0 : k == 0) {
      const_cast<float*>(
          to.scale)[matrix * to.scale_batch_stride + row + k / 128 * to.scale_k_stride] =
          decode_e8m0(smaller(exponent, 255));
    }
    float rounded[kRun];
    cast::decode(folded, is_e5m2(), rounded);
    float2 squares = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      squares.x += (rounded[i] - values[i]) * (rounded[i] - values[i]);
      squares.y += values[i] * values[i];
    }
    return squares;
  }

  OCTILE_DEVICE void fold_blocks(int first) const {
    MxRun runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) runs[i] = load(first + i * kStep + lane_index() * kRun);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float values[kRun];
      int exponent = decode(runs[i], values);
#pragma unroll
      for (int distance = 1; distance < 128 / kRun; distance *= 2) {
        exponent = larger(exponent, __shfl_xor_sync(kAllLanes, exponent, distance));
      }
      store(first + i * kStep + lane_index() * kRun, runs[i], values, exponent);
    }
  }

  OCTILE_DEVICE void fold_whole() const {
    float values[kRun];
    int exponent = 0;
    for (int k = lane_index() * kRun; k < p.fold.k; k += kStep)
      exponent = larger(exponent, decode(load(k), values));
    exponent = __reduce_max_sync(kAllLanes, exponent);
    float change = 0, size = 0;
    for (int k = lane_index() * kRun; k < p.fold.k; k += kStep) {
      const MxRun run = load(k);
      decode(run, values);
      const float2 squares = store(k, run, values, exponent);
      change += squares.x, size += squares.y;
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      change += __shfl_xor_sync(kAllLanes, change, distance);
      size += __shfl_xor_sync(kAllLanes, size, distance);
    }
    if (lane_index() > 0 || !p.fold.worst_error || !(change > 0) || exponent == kNanExponent)
      return;
    // Floats that aren't negative are ordered as their bits are.
    atomicMax(reinterpret_cast<int*>(p.fold.worst_error), __float_as_int(sqrtf(change / size)));
  }
};

template <class Format>
__global__ void __launch_bounds__(32 * kWarps) fold_kernel(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  release_next_kernel();
  uint32_t index = blockIdx.x * kWarps + threadIdx.x / 32;
  if (index >= p.warps) return;
  const int span = p.spans.take(index);
  const uint32_t row_index = p.rows.take(index);
  const Row<Format> row{p, index, row_index};
  if (p.fold.to.scale_k_stride) {
    row.fold_blocks(span * kSpan);
  } else {
    row.fold_whole();
  }
}

}  // namespace

void launch_fold(const Fold& fold, bool dependent, void* stream) {
  Params p = {fold, describe_scales(fold.from, fold.format, fold.rows, fold.k, fold.matrices)};
  p.spans = Divisor::of(fold.to.scale_k_stride ? ceil_div(fold.k, kSpan) : 1);
  p.rows = Divisor::of(fold.rows);
  p.warps = fold.matrices * fold.rows * p.spans.value;
  with_decoder(format_of(fold.from, fold.format), [&](auto format) {
    if constexpr (format.kDecodes) {
      launch_kernel(reinterpret_cast<const void*>(fold_kernel<decltype(format)>),
                    {dim3(ceil_div(p.warps, kWarps)), 32 * kWarps, 0, 1, dependent, stream}, p);
    }
  });
}

}  // namespace octile
