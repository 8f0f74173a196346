#include "host/device.hpp"

#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "host/error.hpp"

namespace octile {
namespace {

constexpr int kDefaultSharedLimit = 48 * 1024;
constexpr double kH100MemoryRate = 3.35e6;

Device describe(int ordinal) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, ordinal), "describe the device");
  if (properties.major != 9 || properties.minor != 0) {
    fail(OCTILE_UNSUPPORTED, "device ", ordinal, " (", properties.name, ") has compute capability ",
         properties.major, ".", properties.minor,
         "; Octile's kernels need a Hopper card (9.0), such as an H100 or H200");
  }
  int memory_khz = 0;
  check_cuda(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, ordinal),
             "read the memory clock");
  const double memory_rate = 2 * (memory_khz / 1e3) * (properties.memoryBusWidth / 8);
  Device device{
      ordinal, properties.multiProcessorCount, memory_rate > 0 ? memory_rate : kH100MemoryRate, {}};
  std::memcpy(device.name, properties.name, sizeof device.name);
  return device;
}

// Lets `kernel` use all of an SM's shared memory, once per device.
void raise_shared_limit(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> raised;
  const int ordinal = current_device().ordinal;
  std::lock_guard lock(mutex);
  if (raised.count({ordinal, kernel})) return;
  int limit;
  cudaFuncAttributes attributes;
  check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
             "read the shared memory limit");
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limit - static_cast<int>(attributes.sharedSizeBytes)),
             "raise a kernel's shared memory limit");
  raised.insert({ordinal, kernel});
}

}  // namespace

const Device& current_device() {
  static Device devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  int ordinal;
  if (const cudaError_t result = cudaGetDevice(&ordinal); result != cudaSuccess) {
    cudaGetLastError();
    fail(OCTILE_UNSUPPORTED, "no usable CUDA device (", cudaGetErrorString(result),
         "); Octile needs a Hopper card and a driver for CUDA ", CUDART_VERSION / 1000);
  }
  if (ordinal >= kMaxDevices) {
    fail(OCTILE_UNSUPPORTED, "device ", ordinal, " is past the limit of ", kMaxDevices,
         " devices; narrow CUDA_VISIBLE_DEVICES");
  }
  if (!known[ordinal].load(std::memory_order_acquire)) {
    std::lock_guard lock(mutex);
    if (!known[ordinal].load()) devices[ordinal] = describe(ordinal);
    known[ordinal].store(true, std::memory_order_release);
  }
  return devices[ordinal];
}

const Device& planning_device() {
  static const Device h100{-1, 132, kH100MemoryRate, "NVIDIA H100 80GB HBM3"};
  try {
    return current_device();
  } catch (const Error&) {
    return h100;
  }
}

void launch_by_address(const void* kernel, const Launch& launch, const void** parameters) {
  if (launch.shared_bytes > kDefaultSharedLimit) raise_shared_limit(kernel);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = launch.dependent;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = launch.grid;
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = attributes;
  config.numAttrs = launch.cluster > 1 ? 2 : 1;
  check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(parameters)),
             "launch a kernel");
}

}  // namespace octile
