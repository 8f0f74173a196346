// The streaming kernel, for casts whose input, blocks and output all lie along the same lines.
// Runs go from global memory to registers and back.
#pragma once

#include "octile/cast/writer.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"

namespace octile::cast::stream {

// As load_run, but with vectors at any alignment where the run lies well inside its line.
template <class T, bool kWhole, int kCount>
OCTILE_DEVICE Run<T, kCount> load_any_run(const Params& p, const Cursor& x,
                                          const Inside<kCount>& inside, uint64_t position,
                                          int line) {
  Run<T, kCount> run;
  if (kWhole || !inside.has(line) || !misalignment(x.at(line)) ||
      !has_margins<T>(p.x, position, kCount, p.length))
    return load_run<T, kWhole>(x, inside, line);
  load_unaligned<run.kWords / 4>(x.at(line), run.words);
  return run;
}

// `needs_shifting`, where a line has enough lanes for it.
template <class T, bool kWhole, int kCount>
OCTILE_DEVICE bool shifts(const Params& p, const Cursor& cursor, const Inside<kCount>& inside) {
  return !kWhole && p.lane_shift >= 3 && needs_shifting<T>(cursor, inside);
}

// The writer, made ready to store runs of T at any alignment.
template <class T, bool kWhole, class Output>
OCTILE_DEVICE const Output& for_storing(const Params&, const Output& writer) {
  return writer;
}

template <class T, bool kWhole, int kCount>
OCTILE_DEVICE Writer<kCount> for_storing(const Params& p, Writer<kCount> writer) {
  writer.shifts = shifts<T, kWhole>(p, writer.data, writer.inside);
  return writer;
}

// An operation is one thread's view of the cast. It loads its runs first and then finishes them, so
// that several loads are in flight.

template <class T, int kCount, class Output = Writer<kCount>>
struct Quantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = false;
  using Loaded = Run<T, kRun>;
  const Params& p;
  Cursor x;
  Output writer;
  uint64_t position;

  OCTILE_DEVICE Quantize(const Params& p, const Place& place, int64_t lines)
      : p(p),
        x(p.x, place),
        writer(p.blocks[0], place, lines, p.length),
        position(place.position) {}

  OCTILE_DEVICE void prefetch(int line) const {
    if (writer.inside.has(line)) prefetch_line(x.at(line));
  }

  template <bool kWhole>
  OCTILE_DEVICE Loaded load(int line) const {
    return load_any_run<T, kWhole>(p, x, writer.inside, position, line);
  }

  template <bool kWhole>
  OCTILE_DEVICE void finish(int line, const Loaded& run) const {
    float values[kRun];
    unpack(run, values);
    for_storing<uint8_t, kWhole>(p, writer).template quantize<kWhole>(p.scaling, line, values);
  }
};

template <class T, int kCount>
struct Normalize : Quantize<T, kCount> {
  using Quantize<T, kCount>::Quantize;

  template <bool kWhole>
  OCTILE_DEVICE void finish(int line, const Run<T, kCount>& run) const {
    float values[kCount];
    unpack(run, values);
    for_storing<T, kWhole>(this->p, this->writer).template normalize<T, kWhole>(line, values);
  }
};

template <class T, int kCount>
struct SiluMulQuantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = true;
  struct Loaded {
    Run<T, kRun> gate, up;
  };
  const Params& p;
  Cursor gate, up;
  Writer<kRun> writer;
  uint64_t position;

  OCTILE_DEVICE SiluMulQuantize(const Params& p, const Place& place, int64_t lines)
      : p(p),
        gate(p.x, place),
        up(gate),
        writer(p.blocks[0], place, lines, p.length),
        position(place.position) {
    if (!p.activation.ungated) up.first += p.length * p.x.step;
  }

  OCTILE_DEVICE void prefetch(int line) const {
    if (!writer.inside.has(line)) return;
    prefetch_line(gate.at(line));
    prefetch_line(up.at(line));
  }

  template <bool kWhole>
  OCTILE_DEVICE Loaded load(int line) const {
    return {load_any_run<T, kWhole>(p, gate, writer.inside, position, line),
            load_any_run<T, kWhole>(p, up, writer.inside, position, line)};
  }

  template <bool kWhole>
  OCTILE_DEVICE void finish(int line, const Loaded& runs) const {
    float values[kRun], factors[kRun];
    unpack(runs.gate, values);
    if (p.plain_silu) {
      activations::exact_silu(values);
      unpack(runs.up, factors);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = __fmul_rn(values[i], factors[i]);
    } else {
      unpack(p.activation.ungated ? Run<T, kRun>{} : runs.up, factors);
      activations::activate(p.activation, values, factors);
    }
    for_storing<uint8_t, kWhole>(p, writer).template quantize<kWhole>(p.scaling, line, values);
  }
};

// Scales are float32 or E8M0, unless HalfScale names their 16-bit type.
template <class T, int kCount, class HalfScale = void>
struct Dequantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = false;
  struct Loaded {
    Run<uint8_t, kRun> run;
    uint32_t scale;  // the scale of the run's first element
  };
  const Params& p;
  Cursor x, data, scale;
  Inside<kRun> inside;

  OCTILE_DEVICE Dequantize(const Params& p, const Place& place, int64_t lines)
      : p(p),
        x(p.x, place),
        data(p.blocks[0].data, place),
        scale(p.blocks[0].scale, place, p.blocks[0].line_shift, p.blocks[0].position_shift),
        inside(place, lines, p.length) {}

  // A thread's first line is below the stride and the others are multiples of the stride further,
  // so `line` can be divided by the block's height on its own.
  OCTILE_DEVICE uint32_t load_scale(int line, int element) const {
    if (!inside.has(line) || element >= inside.elements) return 0;
    char* address = scale.at(line >> p.blocks[0].line_shift) + element * scale.step;
    if constexpr (std::is_void_v<HalfScale>) {
      return p.scaling.mx ? global<uint8_t>(address) : global<uint32_t>(address);
    } else {
      return global<uint16_t>(address);
    }
  }

  OCTILE_DEVICE float decode_scale(uint32_t bits) const {
    if constexpr (std::is_void_v<HalfScale>) {
      return p.scaling.mx ? decode_e8m0(bits) : __uint_as_float(bits);
    } else {
      return unpack<HalfScale>(bits, 0);
    }
  }

  OCTILE_DEVICE void prefetch(int line) const {
    if (!inside.has(line)) return;
    prefetch_line(data.at(line));
    prefetch_line(scale.at(line >> p.blocks[0].line_shift));
  }

  template <bool kWhole>
  OCTILE_DEVICE Loaded load(int line) const {
    return {load_run<uint8_t, kWhole>(data, inside, line), load_scale(line, 0)};
  }

  // The host never sets `whole_runs` if blocks lie across the lines, so a whole run has one scale.
  template <bool kWhole>
  OCTILE_DEVICE void finish(int line, const Loaded& loaded) const {
    float values[kRun];
    decode(loaded.run, p.scaling.e5m2, values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool shared = kWhole || i == 0 || p.blocks[0].position_shift > 0;
      const uint32_t bits = shared ? loaded.scale : load_scale(line, i);
      values[i] = __fmul_rn(values[i], decode_scale(bits));
    }
    store_any_run<kWhole>(x, inside, line, pack<T>(values), shifts<T, kWhole>(p, x, inside));
  }
};

template <class T, int kCount>
struct DequantizeByBfloat16 : Dequantize<T, kCount, bfloat16> {
  using Dequantize<T, kCount, bfloat16>::Dequantize;
};

template <class T, int kCount>
struct DequantizeByFloat16 : Dequantize<T, kCount, float16> {
  using Dequantize<T, kCount, float16>::Dequantize;
};

template <int kSteps, class Op>
OCTILE_DEVICE void cast_lines(const Op& op, int stride, bool whole_runs) {
  if (whole_runs) {
    typename Op::Loaded loaded[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) loaded[i] = op.template load<true>(i * stride);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) op.template finish<true>(i * stride, loaded[i]);
  } else {
#pragma unroll 1
    for (int line = 0; line < kSteps * stride; line += stride) {
      op.template finish<false>(line, op.template load<false>(line));
    }
  }
}

template <class Op, int kThreads, int kSteps, int kCtasPerSm>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) kernel(const __grid_constant__ Params p) {
  const int stride = kThreads >> p.lane_shift;
  const uint32_t lane = threadIdx.x & ((1 << p.lane_shift) - 1);
  Place corner = p.raster.place_of(blockIdx.x);
  const auto op_for = [&](int64_t lines) {
    return Op(p, corner.moved(threadIdx.x >> p.lane_shift, lane * Op::kRun), lines);
  };
  const Op op = op_for(p.lines);
  if (blockIdx.x < p.first_wave) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) op.prefetch(i * stride);
  }
  wait_for_previous_kernel();
  release_next_kernel();
  if (Op::kMasked && p.counts) {
    // The host cannot know how many lines are valid, so a smaller grid walks down them.
    const uint64_t lines = clamp<int64_t>(p.counts[corner.batch], 0, p.lines);
    const uint64_t grid_lines = uint64_t{p.raster.bands.value} << p.raster.line_shift;
#pragma unroll 1
    for (; corner.line < lines; corner.line += grid_lines) {
      cast_lines<kSteps>(op_for(lines), stride, p.whole_runs);
    }
  } else {
    cast_lines<kSteps>(op, stride, p.whole_runs);
  }
}

}  // namespace octile::cast::stream
