// The streaming kernel, for casts whose input, blocks and output all lie along the same lines.
// Runs go from global memory to registers and back.
#pragma once

#include "octile/cast/writer.cuh"
#include "octile/common/dependent_launch.cuh"
#include "octile/epilogues/activations.cuh"

namespace octile::cast::stream {

// An operation is one thread's view of the cast. It loads its runs first and then finishes them, so
// that several loads are in flight.

template <class T, int kCount, class Output = Writer<kCount>>
struct Quantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = false;
  static constexpr int kSlotBytes = slot_bytes(kRun * sizeof(T));
  using Loaded = Run<T, kRun>;
  const Params& p;
  Cursor x;
  Output writer;

  OCTILE_DEVICE Quantize(const Params& p, const Place& place, int64_t lines)
      : p(p), x(p.x, place), writer(p.blocks[0], place, lines, p.length) {}

  OCTILE_DEVICE void prefetch(int line) const {
    if (writer.inside.has(line)) prefetch_line(x.at(line));
  }

  template <class Access>
  OCTILE_DEVICE Loaded load(const Access& access, int line) const {
    return access.template load<T>(x, writer.inside, line);
  }

  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int line, const Loaded& run) const {
    float values[kRun];
    unpack(access.arrived(run, x, line), values);
    writer.quantize(access, p.scaling, line, values);
  }
};

template <class T, int kCount>
struct Normalize : Quantize<T, kCount> {
  using Quantize<T, kCount>::Quantize;

  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int line, const Run<T, kCount>& run) const {
    float values[kCount];
    unpack(access.arrived(run, this->x, line), values);
    this->writer.template normalize<T>(access, line, values);
  }
};

template <class T, int kCount>
struct SiluMulQuantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = true;
  static constexpr int kSlotBytes = 2 * slot_bytes(kRun * sizeof(T));
  struct Loaded {
    Run<T, kRun> gate, up;
  };
  const Params& p;
  Cursor gate, up;
  Writer<kRun> writer;

  OCTILE_DEVICE SiluMulQuantize(const Params& p, const Place& place, int64_t lines)
      : p(p), gate(p.x, place), up(gate), writer(p.blocks[0], place, lines, p.length) {
    if (!p.activation.ungated) up.first += p.length * p.x.step;
  }

  OCTILE_DEVICE void prefetch(int line) const {
    if (!writer.inside.has(line)) return;
    prefetch_line(gate.at(line));
    prefetch_line(up.at(line));
  }

  template <class Access>
  OCTILE_DEVICE Loaded load(const Access& access, int line) const {
    return {access.template load<T>(gate, writer.inside, line),
            access.template load<T>(up, writer.inside, line, 1)};
  }

  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int line, const Loaded& loaded) const {
    const Loaded runs = {access.arrived(loaded.gate, gate, line),
                         access.arrived(loaded.up, up, line, 1)};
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
    writer.quantize(access, p.scaling, line, values);
  }
};

// Scales are float32 or E8M0, unless HalfScale names their 16-bit type.
template <class T, int kCount, class HalfScale = void>
struct Dequantize {
  static constexpr int kRun = kCount;
  static constexpr bool kMasked = false;
  static constexpr int kSlotBytes = slot_bytes(kRun * sizeof(T));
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

  template <class Access>
  OCTILE_DEVICE Loaded load(const Access& access, int line) const {
    return {access.template load<uint8_t>(data, inside, line), load_scale(line, 0)};
  }

  // Where blocks lie across the lines, the host asks for strided runs. Any other run has one scale.
  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int line, const Loaded& loaded) const {
    float values[kRun];
    decode(access.arrived(loaded.run, data, line), p.scaling.e5m2, values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool shared =
          !std::is_same_v<Access, Strided> || i == 0 || p.blocks[0].position_shift > 0;
      const uint32_t bits = shared ? loaded.scale : load_scale(line, i);
      values[i] = __fmul_rn(values[i], decode_scale(bits));
    }
    access.store(x, inside, line, pack<T>(values));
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

// Shifted runs wait in shared memory and not in registers, so the host may choose their number.
template <class Op>
OCTILE_DEVICE void cast_shifted(const Op& op, const Place& corner, int64_t lines, int stride) {
  const Params& p = op.p;
  const uint32_t position = (threadIdx.x & ((1 << p.lane_shift) - 1)) * Op::kRun;
  const uint32_t lanes = Shifted::lanes_of(1 << p.lane_shift);
  const int elements = Shifted::elements_of<Op::kRun>(lanes, position, p.length - corner.position);
  const int own_lines =
      int(smaller<int64_t>(lines - corner.line, 1 << 30)) - (threadIdx.x >> p.lane_shift);
  const auto access = [&](int step, bool is_loading) {
    return Shifted{lanes, Shifted::slots_of(lanes, step, Op::kSlotBytes),
                   step * stride < own_lines ? elements : 0, is_loading};
  };
#pragma unroll 1
  for (int step = 0; step < p.shifted_steps; ++step) op.load(access(step, false), step * stride);
#pragma unroll 1
  for (int step = 0; step < p.shifted_steps; ++step) {
    op.finish(access(step, true), step * stride, op.load(access(step, true), step * stride));
  }
}

// `op` is the thread's, for the tile at `corner` of a matrix with that many lines.
template <int kSteps, class Op>
OCTILE_DEVICE void cast_lines(const Op& op, const Place& corner, int64_t lines, int stride) {
  if (op.p.whole_runs) {
    typename Op::Loaded loaded[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) loaded[i] = op.load(Direct<true>{}, i * stride);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) op.finish(Direct<true>{}, i * stride, loaded[i]);
  } else if (op.p.shifts) {
    cast_shifted(op, corner, lines, stride);
  } else {
#pragma unroll 1
    for (int line = 0; line < kSteps * stride; line += stride) {
      op.finish(Strided{}, line, op.load(Strided{}, line));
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
      cast_lines<kSteps>(op_for(lines), corner, lines, stride);
    }
  } else {
    cast_lines<kSteps>(op, corner, p.lines, stride);
  }
}

}  // namespace octile::cast::stream
