// Widens a packed 4-bit weight to e4m3. A CTA takes 16 rows, a warp two of them, and a lane one
// block of each.
#include "catalog/decoders.cuh"
#include "host/device.hpp"
#include "launch/convert.hpp"
#include "launch/packed_weight.hpp"
#include "octile/common/dependent_launch.cuh"
#include "octile/common/divisor.hpp"

namespace octile {
namespace {

using formats::kPackedBlock;

constexpr int kWarps = 8, kSpan = 32 * kPackedBlock;  // a warp's columns

struct Params {
  formats::PackedWeight weight;
  int first_row, end_row;
  Divisor spans;
  char* data;
  int64_t row_stride;
  float* scales;
};

// Word j of a half block has its elements 2j and 2j + 1, and the two that lie 8 later.
template <bool kInterleaves>
OCTILE_DEVICE void store_in_order(char* to, const uint32_t (&words)[4]) {
  constexpr uint32_t kEarly = kInterleaves ? 0x6420 : 0x5410,
                     kLate = kInterleaves ? 0x7531 : 0x7632;
  const uint32_t ordered[] = {
      permute_bytes(words[0], words[1], kEarly), permute_bytes(words[2], words[3], kEarly),
      permute_bytes(words[0], words[1], kLate), permute_bytes(words[2], words[3], kLate)};
  store_words<4>(to, ordered);
}

template <class Format>
__global__ void __launch_bounds__(32 * kWarps) widen_kernel(const __grid_constant__ Params p) {
  using Decoder = formats::FragmentDecoder<Format, __nv_fp8_e4m3>;
  const formats::PackedWeight& w = p.weight;
  uint32_t tile = blockIdx.x;
  const int column = p.spans.take(tile) * kSpan + lane_index() * kPackedBlock;
  const int upper = p.first_row + tile * 2 * kWarps + threadIdx.x / 32;
  const Decoder decoder(w, w.entry(upper, lane_index() % 4));

  uint4 blocks[2] = {};
  formats::StoredScales stored = {};
  float normalizers[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = upper + half * kWarps;
    if (row >= p.end_row || column >= w.k) continue;
    blocks[half] =
        load_once(w.elements.data + uint64_t{row} * w.row_stride + column / 2, kEvictFirst);
    const uint32_t entry =
        column / formats::kChunk * w.chunk_entries + w.entry(row, lane_index() % 4);
    load_words<1>(w.scales.data + (entry * w.entry_bytes & ~3u), &stored.entries[half]);
    if (Format::kHasZeroPoints) stored.zero_points[half] = uint8_t(w.zero_points.data[entry]);
    normalizers[half] = Decoder::normalizer(uint8_t(w.row_exponents.data[row]));
  }
  const auto factors = decoder.factors(stored, normalizers);
  wait_for_previous_kernel();  // which may still read the slab before this one
  release_next_kernel();

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = upper + half * kWarps;
    if (row >= p.end_row || column >= w.k) continue;
    const typename Format::Narrowing narrowing{factors, half};
    uint32_t first[4], second[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) narrowing.narrow((&blocks[half].x)[j], first[j], second[j]);
    char* to = p.data + (row - p.first_row) * p.row_stride + column;
    store_in_order<Format::Narrowing::kInterleaves>(to, first);
    if (column + 16 < w.k) store_in_order<Format::Narrowing::kInterleaves>(to + 16, second);
    if (column > 0) continue;
    const float global = w.global_scales.data ? *formats::global_scale_address(w, 0, row) : 1;
    p.scales[row - p.first_row] = Decoder::restorer(normalizers[half]) * global;
  }
}

}  // namespace

void launch_widening(const Widening& widening, int first_row, bool dependent, void* stream) {
  const int rows = smaller(widening.slab_rows, widening.rows - first_row);
  const Params p = {describe_packed(widening.from, widening.format, widening.rows, widening.k),
                    first_row,
                    first_row + rows,
                    Divisor::of(ceil_div(widening.k, kSpan)),
                    static_cast<char*>(const_cast<void*>(widening.to.data)),
                    widening.to.row_stride,
                    const_cast<float*>(widening.to.scale)};
  const dim3 grid(ceil_div(rows, 2 * kWarps) * p.spans.value);
  with_packed_decoder(format_of(widening.from, widening.format), widening.from.zero_point,
                      [&](auto format) {
                        launch_kernel(reinterpret_cast<const void*>(widen_kernel<decltype(format)>),
                                      {grid, 32 * kWarps, 0, 1, dependent, stream}, p);
                      });
}

}  // namespace octile
