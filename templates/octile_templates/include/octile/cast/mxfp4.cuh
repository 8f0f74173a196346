// The casts to and from MXFP4, as operations of the streaming and the tiled kernel.
//
// Before rounding, a magnitude a has the E2M1 code min(2a, a + 2, a / 2 + 4, 7). Half of that is
// added to a base at which floats step by a half. This rounds it once, with ties to even, and
// leaves the code in the low bits.
#pragma once

#include "octile/cast/stream.cuh"
#include "octile/cast/tiled.cuh"
#include "octile/formats/e2m1.cuh"

namespace octile::cast {

// Takes the bits of `mask` from a, and the others from b.
OCTILE_DEVICE uint32_t blend(uint32_t a, uint32_t b, uint32_t mask) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(word) : "r"(a), "r"(b), "r"(mask));
  return word;
}

// Encodes eight values from `words` on, times `ratio`, a power of two. The first is the low nibble.
template <class T>
OCTILE_DEVICE uint32_t encode_e2m1(const uint32_t* words, float ratio) {
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr uint32_t kBaseBits = 0x4a800000;  // 2^22
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float value = unpack<T>(words[i / kPerWord], i % kPerWord);
    const auto line = [&](float slope, float start) {
      return __float_as_uint(__fmaf_rn(fabsf(value), ratio * slope, 0x1p22f + start));
    };
    const uint32_t code =
        __vimin3_u32(line(1, 0), line(0.5f, 1), smaller(line(0.25f, 2), kBaseBits + 7));
    word = __funnelshift_l(__float_as_uint(value), word, 1) * 8 + code;
  }
  return word - kBaseBits * 0x11111111;
}

// Every ratio is exact in bfloat16, so these values are encoded in pairs, with half the
// instructions.
template <>
OCTILE_DEVICE uint32_t encode_e2m1<bfloat16>(const uint32_t* words, float ratio) {
  constexpr uint32_t kLargestCodes = 0x42874287;  // 64 + 7 / 2
  uint32_t codes[4], bytes[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    __nv_bfloat162 pair;
    memcpy(&pair, words + i, 4);
    const auto line = [&](float slope, float start) {
      const __nv_bfloat162 sum = __hfma2(__habs2(pair), __float2bfloat162_rn(ratio * slope),
                                         __float2bfloat162_rn(64 + start));
      uint32_t bits;
      memcpy(&bits, &sum, 4);
      return bits;
    };
    codes[i] = __vimin3_u16x2(line(1, 0), line(0.5f, 1), __vminu2(line(0.25f, 2), kLargestCodes));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    bytes[i] = blend(permute_bytes(codes[2 * i], codes[2 * i + 1], 0x6420),
                     permute_bytes(words[2 * i], words[2 * i + 1], 0xfdb9), 0x07070707);
  }
  return blend(permute_bytes(bytes[0], bytes[1], 0x6420),
               permute_bytes(bytes[0], bytes[1], 0x7531) << 4, 0x0f0f0f0f);
}

// The bytes of a run of E2M1, whose pairs lie along the lines.
template <int kCount>
OCTILE_DEVICE Inside<kCount / 2> bytes_of(const Place& place, int64_t lines, int64_t length) {
  return {{place.outer, place.batch, place.line, place.position / 2}, lines, length >> 1};
}

// The counterpart of Writer for E2M1 in blocks of 32. It takes runs in their loaded type.
template <int kCount>
struct Mxfp4Writer {
  static constexpr int kBlockShift = 5, kLanes = (1 << kBlockShift) / kCount;
  Cursor data, scale;
  Inside<kCount> inside;
  Inside<kCount / 2> bytes;

  OCTILE_DEVICE Mxfp4Writer(const Blocks& blocks, const Place& place, int64_t lines, int64_t length)
      : data(blocks.data, place, 0, 1),
        scale(blocks.scale, place, 0, kBlockShift),
        inside(place, lines, length),
        bytes(bytes_of<kCount>(place, lines, length)) {
    bytes.lines = inside.lines;  // they are equal, which the compiler cannot see
  }

  template <bool kWhole, class T>
  OCTILE_DEVICE void quantize(Scaling scaling, int line, const Run<T, kCount>& values) const {
    scaling.mx = true;
    const float amax = largest_among<kLanes>(largest_packed(values), kLanes);
    const float ratio =
        scale_block(scaling, amax, scale.at(line), threadIdx.x % kLanes == 0 && inside.has(line));
    // E2M1 has no NaN, so the scale alone marks a block that is not finite.
    const uint32_t mask = __float_as_uint(amax) < kInfinityBits ? ~0u : 0;
    Run<uint8_t, kCount / 2> run;
#pragma unroll
    for (int i = 0; i < run.kWords; ++i) {
      run.words[i] = encode_e2m1<T>(values.words + 8 * i / values.kPerWord, ratio) & mask;
    }
    store_run<kWhole>(data, bytes, line, run);
  }
};

namespace stream {

template <class T, int kCount>
struct QuantizeMxfp4 : Quantize<T, kCount, Mxfp4Writer<kCount>> {
  using Quantize<T, kCount, Mxfp4Writer<kCount>>::Quantize;

  template <class Access>
  OCTILE_DEVICE void finish(const Access& access, int line, const Run<T, kCount>& run) const {
    this->writer.template quantize<Access::kWhole>(this->p.scaling, line,
                                                   access.arrived(run, this->x, line));
  }
};

// The blocks always lie along the lines, since pairs of elements share a byte.
template <class T, int kCount>
struct DequantizeMxfp4 : Dequantize<T, kCount> {
  struct Loaded {
    Run<uint8_t, kCount / 2> run;
    uint32_t scale;
  };
  Inside<kCount / 2> bytes;

  OCTILE_DEVICE DequantizeMxfp4(const Params& p, const Place& place, int64_t lines)
      : Dequantize<T, kCount>(p, place, lines), bytes(bytes_of<kCount>(place, lines, p.length)) {
    this->data = Cursor(p.blocks[0].data, place, 0, 1);
  }

  template <class Access>
  OCTILE_DEVICE Loaded load(const Access&, int line) const {
    return {load_run<uint8_t, Access::kWhole>(this->data, bytes, line), this->load_scale(line, 0)};
  }

  template <class Access>
  OCTILE_DEVICE void finish(const Access&, int line, const Loaded& loaded) const {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = __fmul_rn(formats::e2m1::to_float(loaded.run.words[i / 8], i % 8),
                            decode_e8m0(loaded.scale));
    }
    store_run<Access::kWhole>(this->x, this->inside, line, pack<T>(values));
  }
};

}  // namespace stream

namespace tiled {

template <class T, int kCount>
struct QuantizeMxfp4 {
  using Element = T;
  static constexpr int kRun = kCount;

  template <int kThreads, class Tile>
  OCTILE_DEVICE static void write(const Params& p, const Place& corner, const Tile& tile) {
    const Pass<true, kRun, Tile, Mxfp4Writer<kRun>> pass(p, p.blocks[0], corner);
    pass.walk.for_each_packed(tile, [&](int line, const Run<T, kRun>& run) {
      pass.writer.template quantize<false>(p.scaling, line, run);
    });
  }
};

}  // namespace tiled

}  // namespace octile::cast
