// Instructions that several kernels need, and that CUDA C++ has no exact spelling for.
#pragma once

#include <cstdint>

#include "octile/common/cache_hints.hpp"
#include "octile/common/math.hpp"

namespace octile {

// Unlike fmaxf, this keeps a NaN.
OCTILE_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

OCTILE_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

OCTILE_DEVICE float approximate_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

OCTILE_DEVICE float approximate_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Unlike __byte_perm, this needs no masking of its selectors. One of 8 or more spreads its byte's
// sign.
OCTILE_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(selectors));
  return word;
}

// Takes the bits of `a` where the mask is set, and those of `b` elsewhere, in one instruction.
template <uint32_t kMask>
OCTILE_DEVICE uint32_t select_bits(uint32_t a, uint32_t b) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(word) : "r"(a), "n"(kMask), "r"(b));
  return word;
}

// `exponent` is from -126 to 127.
OCTILE_DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// Rounds four values to FP8, saturating. The first lands in the low byte.
template <bool kE5m2>
OCTILE_DEVICE uint32_t encode_quad(float a, float b, float c, float d) {
  uint32_t word;
#define OCTILE_ENCODE(type)        \
  asm("{ .reg .b16 low, high;"     \
      "cvt.rn.satfinite." type     \
      ".f32 low, %2, %1;"          \
      "cvt.rn.satfinite." type     \
      ".f32 high, %4, %3;"         \
      "mov.b32 %0, {low, high}; }" \
      : "=r"(word)                 \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (kE5m2) {
    OCTILE_ENCODE("e5m2x2");
  } else {
    OCTILE_ENCODE("e4m3x2");
  }
#undef OCTILE_ENCODE
  return word;
}

// Converts two FP8 values to two float16.
OCTILE_DEVICE uint32_t decode_pair(uint16_t pair, bool e5m2) {
  uint32_t word;
  if (e5m2) {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(word) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  }
  return word;
}

// Makes the compiler keep an address in a register instead of working it out again at each use.
OCTILE_DEVICE char* pinned(char* address) {
  asm("" : "+l"(address));
  return address;
}

template <int kWords>
OCTILE_DEVICE void load_words(const char* from, uint32_t* to) {
  if constexpr (kWords == 1) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
  }
}

// Loads data that no other load of this SM needs, bypassing L1. Without a cache hint, L2 would
// evict such lines first, which slows the stream by 3% and more.
OCTILE_DEVICE uint4 load_once(const char* from, uint64_t cache_hint = kEvictNormal) {
  uint4 to;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
               : "l"(from), "l"(cache_hint));
  return to;
}

template <int kWords>
OCTILE_DEVICE void store_words(char* to, const uint32_t* from) {
  if constexpr (kWords == 1) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(from[0]));
  } else if constexpr (kWords == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(from[0]), "r"(from[1]));
  } else {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3]));
  }
}

template <class T>
OCTILE_DEVICE T& global(char* address) {
  __builtin_assume(__isGlobal(address));
  return *reinterpret_cast<T*>(address);
}

// The loads from shared memory are volatile, so that they stay behind the wait for their data.
OCTILE_DEVICE uint32_t load_shared_word(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

OCTILE_DEVICE uint32_t load_shared_half_word(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

OCTILE_DEVICE uint32_t load_shared_byte(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

OCTILE_DEVICE uint2 load_shared_two_words(uint32_t from) {
  uint2 to;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(to.x), "=r"(to.y) : "r"(from) : "memory");
  return to;
}

OCTILE_DEVICE uint4 load_shared_vector(uint32_t from) {
  uint4 to;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
               : "r"(from)
               : "memory");
  return to;
}

OCTILE_DEVICE void store_vector_if(int condition, void* to, const uint4& vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          condition),
      "l"(to), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w)
      : "memory");
}

OCTILE_DEVICE void load_matrices(uint32_t from, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

}  // namespace octile
