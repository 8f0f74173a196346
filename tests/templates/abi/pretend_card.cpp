// An H100 that runs nothing, linked in with --wrap. It refuses what the real driver would refuse.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>

int refusals = 0;

namespace {

constexpr int kSms = 132, kSharedBytes = 232448;

CUresult encode(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool legal = address && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  for (cuuint32_t i = 0; i < rank; ++i) {
    legal &= sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256;
    if (i > 0) legal &= strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40;
  }
  std::memset(map, 0, sizeof *map);
  refusals += !legal;
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" {

cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t __wrap_cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = kSms;
  std::strcpy(properties->name, "NVIDIA H100 80GB HBM3");
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return __wrap_cudaGetDeviceProperties(properties, device);
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? kSms : kSharedBytes;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return *attributes = {}, cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPoint(const char*, void** function, unsigned long long,
                                           cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return *function = reinterpret_cast<void*>(encode), cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long flags,
                                                    cudaDriverEntryPointQueryResult* found) {
  return __wrap_cudaGetDriverEntryPoint(name, function, flags, found);
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  const dim3 grid = config->gridDim;
  bool legal = grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= 65535 &&
               grid.z >= 1 && grid.z <= 65535 && config->dynamicSmemBytes <= kSharedBytes;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    const auto cluster = config->attrs[i].val.clusterDim;
    legal &= cluster.x * cluster.y <= 8 && grid.x % cluster.x == 0 && grid.y % cluster.y == 0;
  }
  refusals += !legal;
  return legal ? cudaSuccess : cudaErrorInvalidValue;
}
}
