// The tiled kernel, for casts whose blocks or outputs cross the input's lines. A CTA copies a tile
// to shared memory once, and writes each output from there in runs along that output's own lines.
#pragma once

#include "octile/cast/tile.cuh"
#include "octile/cast/writer.cuh"
#include "octile/common/dependent_launch.cuh"

namespace octile::cast::tiled {

// A thread's share of one output, whose lines are the tile's lines or, if kTransposed, positions.
template <bool kTransposed, int kRun, class Tile, class Output = Writer<kRun>>
struct Pass {
  typename Tile::template Walk<kTransposed> walk;
  int64_t lines, length;  // from the tile's corner on
  Output writer;

  OCTILE_DEVICE Pass(const Params& p, const Blocks& blocks, const Place& corner)
      : lines(kTransposed ? p.length - corner.position : p.lines - corner.line),
        length(kTransposed ? p.lines - corner.line : p.length - corner.position),
        writer(blocks,
               (kTransposed ? corner.transposed() : corner).moved(walk.first, walk.position),
               kTransposed ? p.length : p.lines, kTransposed ? p.lines : p.length) {}

  // Calls visit(access, line, values) for each run, with the fastest access that can store it as T.
  template <class T, class Visit>
  OCTILE_DEVICE void for_each(const Params& p, const Tile& tile, Visit&& visit) const {
    const Cursor& data = writer.data;
    const bool is_ragged =
        (misalignment(data.first) | data.line_stride % 16 | writer.inside.elements % kRun) != 0;
    if (p.shifts && data.step == sizeof(T) && __any_sync(kAllLanes, is_ragged)) {
      const uint32_t lanes = Shifted::lanes_of(walk.kRuns);
      const int elements = Shifted::elements_of<kRun>(lanes, walk.position, length);
      const int own_lines = int(smaller<int64_t>(lines, 1 << 30)) - walk.first;
      char* const slot = Shifted::slots_of(lanes, 0, slot_bytes(16), Tile::kBytes);
      walk.for_each(tile, [&](int line, float (&values)[kRun]) {
        visit(Shifted{lanes, slot, line < own_lines ? elements : 0}, line, values);
      });
    } else {
      walk.for_each(tile, [&](int line, float (&values)[kRun]) { visit(Strided{}, line, values); });
    }
  }
};

template <class T, int kCount>
struct Normalize {
  using Element = T;
  static constexpr int kRun = kCount;

  template <int kThreads, class Tile>
  OCTILE_DEVICE static void write(const Params& p, const Place& corner, const Tile& tile) {
    const Pass<true, kRun, Tile> pass(p, p.blocks[0], corner);
    pass.template for_each<T>(p, tile, [&](const auto& access, int line, float (&values)[kRun]) {
      pass.writer.template normalize<T>(access, line, values);
    });
  }
};

template <class T, int kCount>
struct Quantize {
  using Element = T;
  static constexpr int kRun = kCount;
  using Values = float[kRun];
  // The multipliers of blocks that lie across an output's lines, by block and by position.
  using Ratios = float[kLargestBlock / 32][kLargestBlock];

  // Both outputs of a square block share its maximum.
  template <int kThreads, class Tile>
  OCTILE_DEVICE static void write(const Params& p, const Place& corner, const Tile& tile) {
    const bool square = p.blocks[0].line_shift > 0 && p.blocks[0].position_shift > 0;
    const float amax = square ? largest_in<kThreads>(tile) : 0;
#pragma unroll 1
    for (int i = 0; i < p.outputs; ++i) {
      if (p.blocks[i].transposed) {
        write_output<true>(p, p.blocks[i], corner, tile, amax);
      } else {
        write_output<false>(p, p.blocks[i], corner, tile, amax);
      }
    }
  }

  template <bool kTransposed, class Tile>
  OCTILE_DEVICE static void write_output(const Params& p, const Blocks& blocks, const Place& corner,
                                         const Tile& tile, float amax) {
    if (blocks.line_shift == 0) {
      const Pass<kTransposed, kRun, Tile> pass(p, blocks, corner);
      pass.template for_each<uint8_t>(p, tile, [&](const auto& access, int line, Values& values) {
        pass.writer.quantize(access, p.scaling, line, values);
      });
    } else if (blocks.position_shift > 0) {
      const Cursor scale(blocks.scale, kTransposed ? corner.transposed() : corner,
                         blocks.line_shift, blocks.position_shift);
      const float ratio = scale_block(p.scaling, amax, scale.first, threadIdx.x == 0);
      const Pass<kTransposed, kRun, Tile> pass(p, blocks, corner);
      pass.template for_each<uint8_t>(p, tile, [&](const auto& access, int line, Values& values) {
        pass.writer.write_data(access, p.scaling, line, values, ratio);
      });
    } else {
      write_across<kTransposed>(p, blocks, corner, tile);
    }
  }

  template <bool kTransposed, class Tile>
  OCTILE_DEVICE static void write_across(const Params& p, const Blocks& blocks, const Place& corner,
                                         const Tile& tile) {
    __shared__ __align__(16) Ratios ratios;
    scale_across<!kTransposed>(p, blocks, corner, tile, ratios);
    __syncthreads();
    const Pass<kTransposed, kRun, Tile> pass(p, blocks, corner);
    pass.template for_each<uint8_t>(p, tile, [&](const auto& access, int line, Values& values) {
      const float* ratio = ratios[(pass.walk.first + line) >> blocks.line_shift];
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const float4 quad = *reinterpret_cast<const float4*>(ratio + pass.walk.position + i);
        values[i] = __fmul_rn(values[i], quad.x);
        values[i + 1] = __fmul_rn(values[i + 1], quad.y);
        values[i + 2] = __fmul_rn(values[i + 2], quad.z);
        values[i + 3] = __fmul_rn(values[i + 3], quad.w);
      }
      access.store(pass.writer.data, pass.writer.inside, line, encode(values, p.scaling.e5m2));
    });
    __syncthreads();  // the next output reuses `ratios`
  }

  // Blocks that lie across an output's lines lie along the lines of its transpose.
  template <bool kTransposed, class Tile>
  OCTILE_DEVICE static void scale_across(const Params& p, const Blocks& blocks, const Place& corner,
                                         const Tile& tile, Ratios& ratios) {
    Blocks turned = blocks;
    turned.scale.line_stride = blocks.scale.step;
    turned.scale.step = blocks.scale.line_stride;
    turned.position_shift = blocks.line_shift;
    const Pass<kTransposed, kRun, Tile> pass(p, turned, corner);
    float* row = ratios[pass.walk.position >> blocks.line_shift] + pass.walk.first;
    pass.walk.for_each(tile, [&](int line, Values& values) {
      const float ratio = pass.writer.write_scale(p.scaling, line, values);
      if (pass.writer.leads) row[line] = ratio;
    });
  }

  template <int kThreads, class Tile>
  OCTILE_DEVICE static float largest_in(const Tile& tile) {
    constexpr int kWarps = kThreads / 32;
    __shared__ float warp_maxima[kWarps];
    float amax = 0;
    typename Tile::template Walk<false>().for_each(
        tile, [&](int, Values& values) { amax = max_or_nan(amax, largest_magnitude(values)); });
    amax = largest_among<32>(amax, 32);
    if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = amax;
    __syncthreads();
    return largest_among<kWarps>(warp_maxima[threadIdx.x % kWarps], kWarps);
  }
};

template <class Op, int kLines, int kLength, int kThreads, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  using InputTile = Tile<typename Op::Element, Op::kRun, kLines, kLength, kThreads>;
  extern __shared__ __align__(16) char memory[];
  const InputTile tile{memory};
  const Place corner = p.raster.place_of(blockIdx.x);
  if (corner.line >= uint64_t(p.lines)) return;  // the last band may overhang
  const typename InputTile::Filler filler(p, corner);
  if (blockIdx.x < p.first_wave) filler.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  filler.fill(p, corner, tile);
  Op::template write<kThreads>(p, corner, tile);
}

}  // namespace octile::cast::tiled
