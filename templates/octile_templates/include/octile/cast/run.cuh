// A run: neighbouring elements of a line, packed in one thread's registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "octile/cast/params.hpp"
#include "octile/common/ptx.cuh"

namespace octile::cast {

using bfloat16 = __nv_bfloat16;
using float16 = __half;
using float32 = float;

template <class T, int kCount>
struct Run {
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = kCount / kPerWord;
  using Bits = std::conditional_t<kPerWord == 1, uint32_t,
                                  std::conditional_t<kPerWord == 2, uint16_t, uint8_t>>;
  uint32_t words[kWords];
};

template <class T>
OCTILE_DEVICE float unpack(uint32_t word, int index) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    return __uint_as_float(index ? word & 0xffff0000 : word << 16);
  } else if constexpr (std::is_same_v<T, float16>) {
    return __half2float(__ushort_as_half(index ? word >> 16 : word));
  } else {
    return __uint_as_float(word);
  }
}

template <class T, int kCount>
OCTILE_DEVICE void unpack(const Run<T, kCount>& run, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = unpack<T>(run.words[i / run.kPerWord], i % run.kPerWord);
  }
}

template <class T, int kCount>
OCTILE_DEVICE Run<T, kCount> pack(const float (&values)[kCount]) {
  Run<T, kCount> run;
#pragma unroll
  for (int i = 0; i < run.kWords; ++i) {
    if constexpr (std::is_same_v<T, bfloat16>) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
      memcpy(&run.words[i], &pair, 4);
    } else if constexpr (std::is_same_v<T, float16>) {
      const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      memcpy(&run.words[i], &pair, 4);
    } else {
      run.words[i] = __float_as_uint(values[i]);
    }
  }
  return run;
}

// Points at one position of a view, in a thread's first line and in the lines after it.
struct Cursor {
  char* first;
  int64_t line_stride, step;
  const char* end;  // of the view

  OCTILE_DEVICE Cursor(const View& view, const Place& place, int line_shift = 0,
                       int position_shift = 0)
      : first(pinned(view.data + place.outer * view.outer_stride + place.batch * view.batch_stride +
                     (place.line >> line_shift) * view.line_stride +
                     (place.position >> position_shift) * view.step)),
        line_stride(view.line_stride),
        step(view.step),
        end(view.end) {}

  OCTILE_DEVICE char* at(uint32_t line) const { return first + line * line_stride; }
};

// How much of a thread's runs lies inside the matrix.
template <int kCount>
struct Inside {
  int lines, elements;

  OCTILE_DEVICE Inside(const Place& place, int64_t all_lines, int64_t length)
      : lines(clamp<int64_t>(all_lines - place.line, 0, 1 << 30)),
        elements(clamp<int64_t>(length - place.position, 0, kCount)) {
    if (elements == 0) lines = 0;
  }

  OCTILE_DEVICE bool has(int line) const { return line < lines; }
};

template <class T, int kCount>
OCTILE_DEVICE bool is_whole(const char* address, int64_t step, int count) {
  constexpr int kAlignment = smaller<int>(kCount * sizeof(T), 16);
  return count == kCount && step == sizeof(T) &&
         reinterpret_cast<uintptr_t>(address) % kAlignment == 0;
}

// Elements outside the matrix read as zero. kWhole promises that runs inside it are whole.
template <class T, bool kWhole, int kCount>
OCTILE_DEVICE Run<T, kCount> load_run(const Cursor& cursor, const Inside<kCount>& inside,
                                      int line) {
  using Result = Run<T, kCount>;
  char* from = cursor.at(line);
  Result run = {};
  if (!inside.has(line)) return run;
  if (kWhole || is_whole<T, kCount>(from, cursor.step, inside.elements)) {
#pragma unroll
    for (int i = 0; i < Result::kWords; i += 4) {
      load_words<smaller(Result::kWords, 4)>(from + 4 * i, run.words + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += cursor.step) {
      const uint32_t bits = i < inside.elements ? global<typename Result::Bits>(from) : 0;
      run.words[i / run.kPerWord] |= bits << (i % run.kPerWord * 8 * sizeof(T));
    }
  }
  return run;
}

template <bool kWhole, class T, int kCount>
OCTILE_DEVICE void store_run(const Cursor& cursor, const Inside<kCount>& inside, int line,
                             Run<T, kCount> run) {
  using Source = Run<T, kCount>;
  char* to = cursor.at(line);
  if (!inside.has(line)) return;
  if (kWhole || is_whole<T, kCount>(to, cursor.step, inside.elements)) {
#pragma unroll
    for (int i = 0; i < Source::kWords; i += 4) {
      store_words<smaller(Source::kWords, 4)>(to + 4 * i, run.words + i);
    }
  } else {
    // The run shifts down as it goes: indexing it would move it out of the registers.
#pragma unroll 1
    for (int i = 0; i < inside.elements; ++i, to += cursor.step) {
      global<typename Source::Bits>(to) = run.words[0];
#pragma unroll
      for (int w = 0; w < Source::kWords; ++w) {
        const uint32_t next = w + 1 < Source::kWords ? run.words[w + 1] : 0;
        run.words[w] = __funnelshift_rc(run.words[w], next, 8 * sizeof(T));
      }
    }
  }
}

}  // namespace octile::cast
