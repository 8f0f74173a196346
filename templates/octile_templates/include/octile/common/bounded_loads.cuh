// Loads that give zeros unless `offset < end`. They are predicated in PTX, where the compiler would
// work out each address again under its condition.
#pragma once

#include <cstdint>

#include "octile/common/cache_hints.hpp"
#include "octile/common/math.hpp"

namespace octile {

#define OCTILE_BEFORE(offset, end) "{ .reg .pred p; setp.lt.s32 p, " offset ", " end "; @p "

OCTILE_DEVICE uint32_t load_word_before(int offset, int end, const char* from) {
  uint32_t word = 0;
  asm volatile(OCTILE_BEFORE("%1", "%2") "ld.global.b32 %0, [%3]; }"
               : "+r"(word)
               : "r"(offset), "r"(end), "l"(from));
  return word;
}

OCTILE_DEVICE uint2 load_two_words_before(int offset, int end, const char* from) {
  uint2 to = {};
  asm volatile(OCTILE_BEFORE("%2", "%3") "ld.global.v2.b32 {%0, %1}, [%4]; }"
               : "+r"(to.x), "+r"(to.y)
               : "r"(offset), "r"(end), "l"(from));
  return to;
}

// Other warps of the SM load the same tokens, so these stay in L1.
OCTILE_DEVICE uint4 load_tokens_before(int offset, int end, const char* from) {
  uint4 to = {};
  asm volatile(OCTILE_BEFORE("%4", "%5") "ld.global.v4.b32 {%0, %1, %2, %3}, [%6]; }"
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
               : "r"(offset), "r"(end), "l"(from));
  return to;
}

OCTILE_DEVICE uint4 load_weights_before(int offset, int end, const char* from) {
  uint4 to = {};
  asm volatile(OCTILE_BEFORE("%4", "%5") "ld.global.L1::no_allocate.L2::cache_hint.v4.b32"
                                         " {%0, %1, %2, %3}, [%6], %7; }"
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
               : "r"(offset), "r"(end), "l"(from), "l"(kEvictFirst));
  return to;
}

OCTILE_DEVICE void prefetch_before(int offset, int end, const char* address) {
  asm volatile(OCTILE_BEFORE("%0", "%1") "prefetch.global.L2 [%2]; }" ::"r"(offset), "r"(end),
               "l"(address));
}

#undef OCTILE_BEFORE

}  // namespace octile
