// L2 eviction policies, as the `cache_hint` operand of a load or a store takes them.
#pragma once

#include <cstdint>

namespace octile {

constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000,
                   kEvictLast = 0x14F0000000000000;

}  // namespace octile
