// An H100 that runs nothing, linked in with --wrap. It refuses what the real driver would refuse.
#include "pretend_card.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>

using namespace pretend;

namespace {

constexpr int kSharedBytes = 232448;
constexpr Slice kWholeCard = {132, 8, 0};

const Slice& slice_of(int device) { return device == kMigDevice ? kMigSlice : kWholeCard; }

bool is_default(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

const Slice* green_context(CUstream stream) {
  return is_default(stream) ? current_context : reinterpret_cast<const Slice*>(stream);
}

const Slice& slice_of(cudaStream_t stream) {
  return green_context(stream) ? *green_context(stream) : slice_of(device);
}

CUresult get_context(CUstream stream, const Slice** context) {
  refusals += is_default(stream);  // it would invalidate a capture
  return *context = green_context(stream), CUDA_SUCCESS;
}

CUresult get_current(const Slice** context) {
  return *context = &slice_of(CUstream{}), CUDA_SUCCESS;
}

CUresult get_id(const Slice* context, unsigned long long* id) {
  return *id = (context ? context : current_context)->id, CUDA_SUCCESS;
}

CUresult get_resource(const Slice* context, CUdevResource* resource, CUdevResourceType type) {
  resource->sm.smCount = context->sms;
  return type == CU_DEV_RESOURCE_TYPE_SM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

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

cudaError_t __wrap_cudaGetDevice(int* ordinal) { return *ordinal = device, cudaSuccess; }
cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t __wrap_cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = slice_of(device).sms;
  std::strcpy(properties->name, "NVIDIA H100 80GB HBM3");
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return __wrap_cudaGetDeviceProperties(properties, device);
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? slice_of(device).sms : kSharedBytes;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return *attributes = {}, cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                    unsigned version, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* found) {
  static const std::map<std::string, void*> functions = {
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode)},
      {"cuStreamGetGreenCtx", reinterpret_cast<void*>(get_context)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_current)},
      {"cuCtxGetId", reinterpret_cast<void*>(get_id)},
      {"cuCtxGetDevResource", reinterpret_cast<void*>(get_resource)},
      {"cuGreenCtxGetDevResource", reinterpret_cast<void*>(get_resource)},
      {"cuGreenCtxGetId", reinterpret_cast<void*>(get_id)}};
  if (static_cast<int>(version) > driver_version) return cudaErrorInvalidValue;
  if (found) *found = cudaDriverEntryPointSuccess;
  return *function = functions.at(name), cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPoint(const char* name, void** function,
                                           unsigned long long flags,
                                           cudaDriverEntryPointQueryResult* found) {
  return __wrap_cudaGetDriverEntryPointByVersion(name, function, 12000, flags, found);
}

cudaError_t __wrap_cudaOccupancyMaxPotentialClusterSize(int* size, const void*,
                                                        const cudaLaunchConfig_t* config) {
  ++cluster_queries;
  return *size = slice_of(config->stream).max_cluster, cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  const dim3 grid = config->gridDim;
  bool legal = grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= 65535 &&
               grid.z >= 1 && grid.z <= 65535 && config->dynamicSmemBytes <= kSharedBytes;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    const auto cluster = config->attrs[i].val.clusterDim;
    legal &= int(cluster.x * cluster.y) <= slice_of(config->stream).max_cluster &&
             grid.x % cluster.x == 0 && grid.y % cluster.y == 0;
  }
  legal &= config->blockDim.x >= 1 && config->blockDim.x <= 1024;
  ++launches;
  last_ctas = grid.x * grid.y * grid.z;
  refusals += !legal;
  return legal ? cudaSuccess : cudaErrorInvalidValue;
}
}
