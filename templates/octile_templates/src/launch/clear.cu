#include "host/device.hpp"
#include "launch/convert.hpp"
#include "octile/common/dependent_launch.cuh"

namespace octile {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) clear_kernel(uint32_t* words, int count) {
  release_next_kernel();
  wait_for_previous_kernel();  // the previous kernel may still be using this memory
  for (int i = threadIdx.x; i < count; i += kThreads) words[i] = 0;
}

}  // namespace

void launch_clear(uint32_t* words, int count, bool dependent, void* stream) {
  launch_kernel(reinterpret_cast<const void*>(clear_kernel),
                {dim3(1), kThreads, 0, 1, dependent, stream}, words, count);
}

}  // namespace octile
