#include <climits>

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

  // What the elements are multiplied by, to stand under the scale 2^(common - 127).
  OCTILE_DEVICE float factor_under(int common) const {
    return power_of_two(clamp(exponent - common, -126, 126));
  }
};

using Values = float[kRun];

// The K group of a column that only moves forward. Ends are kept rising, so it is the first group
// that ends after the column. Any columns past the last end count as one more group.
struct Group {
  const Fold& fold;
  int index = 0, end;

  // The whole warp searches for one column.
  OCTILE_DEVICE Group(const Fold& fold, int column) : fold(fold) {
    unsigned later;
    while (!(later = __ballot_sync(kAllLanes, end_of(index + lane_index()) > column))) index += 32;
    index += __ffs(later) - 1;
    end = end_of(index);
  }

  OCTILE_DEVICE int end_of(int group) const {
    return group < fold.groups ? fold.ends[group] : INT_MAX;
  }

  OCTILE_DEVICE void advance_to(int column) {
    while (end <= column) end = end_of(++index);
  }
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

  OCTILE_DEVICE void decode(MxRun run, Values& values) const {
    Format::run_to_fp8(p.scales.are_packed(), run.elements.words);
    cast::decode(run.elements, is_e5m2(), values);
  }

  // The exponent of the smallest scale under which these values of the run still fit FP8.
  OCTILE_DEVICE int needed_exponent(const MxRun& run, const Values& values) const {
    const float amax = cast::largest_magnitude(values);
    if (run.exponent == kE8m0Nan || !(amax < INFINITY)) return kNanExponent;
    // Both types' largest value is 1.75 times a power of two.
    const int power = (__float_as_uint(amax) + 0x1fffff) >> 23;
    return amax == 0 ? 0 : larger(run.exponent + power - 127 - (is_e5m2() ? 15 : 8), 0);
  }

  OCTILE_DEVICE void store_scale(int index, int exponent) const {
    const octile_operand& to = p.fold.to;
    const_cast<float*>(to.scale)[matrix * to.scale_batch_stride + row + index * to.scale_k_stride] =
        decode_e8m0(smaller(exponent, 255));
  }

  // Returns the values as they were rounded.
  OCTILE_DEVICE cast::Run<uint8_t, kRun> store(int k, const Values& values) const {
    const auto folded = cast::encode(values, is_e5m2());
    const octile_operand& to = p.fold.to;
    char* data = static_cast<char*>(const_cast<void*>(to.data)) + matrix * to.batch_stride +
                 row * to.row_stride;
    if (k < p.fold.k) store_words<4>(data + k, folded.words);
    return folded;
  }

  // Gives a common scale to the columns of group `group` that lie in the lane's block of 128. Bit i
  // of `members` tells whether column k + i is among them. All lanes call this.
  OCTILE_DEVICE void fold_part(int k, const MxRun& run, Values& values, unsigned members, int group,
                               bool exists) const {
    Values part;
#pragma unroll
    for (int i = 0; i < kRun; ++i) part[i] = members >> i & 1 ? values[i] : 0;
    int exponent = members ? needed_exponent(run, part) : 0;
#pragma unroll
    for (int distance = 1; distance < 128 / kRun; distance *= 2) {
      exponent = larger(exponent, __shfl_xor_sync(kAllLanes, exponent, distance));
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (members >> i & 1) values[i] *= run.factor_under(exponent);
    }
    if (exists && k % 128 == 0) store_scale(k / 128 + group, exponent);
  }

  OCTILE_DEVICE void fold_blocks(int first) const {
    MxRun runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) runs[i] = load(first + i * kStep + lane_index() * kRun);
    Group group(p.fold, first);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * kStep + lane_index() * kRun;
      const auto columns_before = [&](int column) {
        return (1u << clamp(column - k, 0, kRun)) - 1;
      };
      int begin = k / 128 * 128;
      const int end = smaller(begin + 128, p.fold.k);
      Values values;
      decode(runs[i], values);
      group.advance_to(begin);
      if (OCTILE_UNLIKELY(__any_sync(kAllLanes, group.end < end))) {
        while (__any_sync(kAllLanes, begin < end)) {
          const int stop = smaller(group.end, end);
          const unsigned members = columns_before(stop) & ~columns_before(begin);
          fold_part(k, runs[i], values, members, group.index, begin < end);
          group.advance_to(begin = stop);
        }
      } else {
        fold_part(k, runs[i], values, ~0u, group.index, begin < end);
      }
      store(k, values);
    }
  }

  OCTILE_DEVICE void fold_whole() const {
    Values values, rounded;
    int exponent = 0;
    for (int k = lane_index() * kRun; k < p.fold.k; k += kStep) {
      const MxRun run = load(k);
      decode(run, values);
      exponent = larger(exponent, needed_exponent(run, values));
    }
    exponent = __reduce_max_sync(kAllLanes, exponent);
    if (lane_index() == 0) store_scale(0, exponent);
    float change = 0, size = 0;
    for (int k = lane_index() * kRun; k < p.fold.k; k += kStep) {
      const MxRun run = load(k);
      decode(run, values);
#pragma unroll
      for (float& value : values) value *= run.factor_under(exponent);
      cast::decode(store(k, values), is_e5m2(), rounded);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        change += (rounded[i] - values[i]) * (rounded[i] - values[i]);
        size += values[i] * values[i];
      }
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
