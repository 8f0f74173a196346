// Zeroes words of device memory, in stream order.
#pragma once

#include <cstdint>

namespace octile {

// Unlike cudaMemsetAsync, a dependent launch of this lets the next kernel set up meanwhile.
void launch_clear(uint32_t* words, int count, bool dependent, void* stream);

}  // namespace octile
