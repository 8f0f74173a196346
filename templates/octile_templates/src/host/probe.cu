#include "host/device.hpp"

namespace octile {
namespace {
__global__ void probe() {}
}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(probe); }

}  // namespace octile
