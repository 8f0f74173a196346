#include "host/device.hpp"

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "host/error.hpp"

namespace octile {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kDefaultSharedLimit = 44 * 1024;  // 48 KB, less room for a kernel's static part
constexpr int kOverHalfAnSm = 200 * 1024;       // bytes of shared memory
constexpr double kH100MemoryRate = 3.35e6;
constexpr int kSmallestCardSms = 78;  // of an H20; MIG and MPS report a slice as a smaller device
constexpr int kRememberedContexts = 16;
constexpr Device kH100{-1, 132, kH100MemoryRate, "NVIDIA H100 80GB HBM3"};

using ContextId = unsigned long long;

std::atomic<const Device*> assumed_card = nullptr;

// Asks the driver directly, since any call of the runtime would start it.
bool cuda_is_started() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) return false;
  const auto count_devices =
      reinterpret_cast<PFN_cuDeviceGetCount_v2000>(dlsym(driver, "cuDeviceGetCount"));
  int count;
  const bool is_started = count_devices && count_devices(&count) == CUDA_SUCCESS;
  dlclose(driver);
  return is_started;
}

// Lets `kernel` use all of an SM's shared memory, once per device.
void raise_shared_limit(const void* kernel, int ordinal) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> raised;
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

// The largest cluster that `stream` runs when no two CTAs share an SM.
int largest_cluster(const Device& device, void* stream) {
  raise_shared_limit(probe_kernel(), device.ordinal);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(kPortableCluster);
  config.blockDim = dim3(128);
  config.dynamicSmemBytes = kOverHalfAnSm;
  config.stream = static_cast<cudaStream_t>(stream);
  int size = 0;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&size, probe_kernel(), &config),
             "find the largest cluster of this part of the card");
  return std::clamp(size, 1, std::min(kPortableCluster, device.sm_count));
}

Device describe(int ordinal) {
  static char names[kMaxDevices][sizeof(cudaDeviceProp::name)];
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
  std::memcpy(names[ordinal], properties.name, sizeof properties.name);
  Device device{ordinal, properties.multiProcessorCount,
                memory_rate > 0 ? memory_rate : kH100MemoryRate, names[ordinal]};
  // Query only slices: the query creates a context, which planning otherwise doesn't need.
  device.is_slice = device.sm_count < kSmallestCardSms;
  if (device.is_slice) device.max_cluster = largest_cluster(device, nullptr);
  return device;
}

Device describe_green(Device device, int sm_count, void* stream) {
  if (sm_count > 0 && sm_count < device.sm_count) {
    device.sm_count = sm_count;
    device.is_slice = true;
  }
  device.max_cluster = largest_cluster(device, stream);
  return device;
}

// Remembered by the context's id, not its handle, which a later context may reuse. Drivers before
// CUDA 12.9 give no ids, and are asked each time. A null `context` is the current one.
Device remembered(CUgreenCtx context, const std::function<Device()>& describe) {
  static const auto get_id =
      driver_function<CUresult (*)(CUgreenCtx, ContextId*)>("cuGreenCtxGetId", 12090);
  thread_local std::optional<std::pair<ContextId, Device>> recent[kRememberedContexts];
  ContextId id;
  if (!get_id || get_id(context, &id) != CUDA_SUCCESS) return describe();
  auto& entry = recent[id % kRememberedContexts];
  if (!entry || entry->first != id) entry = {id, describe()};
  return entry->second;
}

Device created_stream_device(const Device& card, CUstream stream) {
  static const auto get_context =
      driver_function<PFN_cuStreamGetGreenCtx_v12040>("cuStreamGetGreenCtx", 12040);
  static const auto get_resource =
      driver_function<PFN_cuGreenCtxGetDevResource_v12040>("cuGreenCtxGetDevResource", 12040);
  // A driver without these calls has no green contexts, and they fail on a thread with no context.
  CUgreenCtx context = nullptr;
  if (!get_context || get_context(stream, &context) != CUDA_SUCCESS || !context) return card;
  return remembered(context, [&] {
    CUdevResource resource = {};
    if (const CUresult result = get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM)) {
      fail(OCTILE_CUDA_ERROR, "the driver failed to count the SMs of the stream's green context, ",
           "with error ", result);
    }
    return describe_green(card, resource.sm.smCount, stream);
  });
}

// A default stream belongs to the current context, so this asks about that: a query on the legacy
// stream would invalidate the capture of any blocking stream.
Device default_stream_device(const Device& card) {
  static const auto get_current =
      driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent", 4000);
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId", 12000);
  static const auto get_resource =
      driver_function<PFN_cuCtxGetDevResource_v12040>("cuCtxGetDevResource", 12040);
  thread_local std::pair<CUcontext, ContextId> last_whole;
  std::pair<CUcontext, ContextId> current;
  auto& [context, id] = current;
  if (!get_resource || get_current(&context) != CUDA_SUCCESS || !context) return card;
  if (get_id(context, &id) != CUDA_SUCCESS || current == last_whole) return card;
  CUdevResource resource = {};
  const bool is_counted = get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  const int sm_count = is_counted ? resource.sm.smCount : 0;
  if (sm_count > 0 && sm_count < card.sm_count) {
    return remembered(nullptr, [&] { return describe_green(card, sm_count, nullptr); });
  }
  last_whole = current;
  return card;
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
  require_support(ordinal < kMaxDevices, "device ", ordinal, " is past the limit of ", kMaxDevices,
                  " devices; narrow CUDA_VISIBLE_DEVICES");
  if (!known[ordinal].load(std::memory_order_acquire)) {
    std::lock_guard lock(mutex);
    if (!known[ordinal].load()) devices[ordinal] = describe(ordinal);
    known[ordinal].store(true, std::memory_order_release);
  }
  return devices[ordinal];
}

const Device& planning_device() {
  if (const Device* card = assumed_card.load(std::memory_order_acquire)) {
    if (!cuda_is_started()) return *card;
    assumed_card.store(nullptr);
  }
  try {
    return current_device();
  } catch (const Error&) {
    return kH100;
  }
}

void assume_card(const Device* card) {
  if (!card) return assumed_card.store(&kH100);
  static std::mutex mutex;
  static std::list<std::pair<Device, std::string>> kept;  // other threads may use earlier ones
  std::lock_guard lock(mutex);
  auto& [device, name] = kept.emplace_back(*card, card->name);
  device.name = name.c_str();
  device.ordinal = kH100.ordinal - static_cast<int>(kept.size());  // a key of cached plans
  device.is_slice = device.sm_count < kSmallestCardSms;
  assumed_card.store(&device);
}

Device stream_device(void* stream) {
  const Device& card = planning_device();
  if (card.ordinal < 0) return card;
  const auto handle = static_cast<CUstream>(stream);
  const bool is_default = !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? default_stream_device(card) : created_stream_device(card, handle);
}

void launch_by_address(const void* kernel, const Launch& launch, const void** parameters) {
  if (launch.shared_bytes > kDefaultSharedLimit) {
    raise_shared_limit(kernel, current_device().ordinal);
  }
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
