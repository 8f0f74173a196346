#include "host/tensor_map.hpp"

#include <cudaTypedefs.h>

#include "host/device.hpp"
#include "host/error.hpp"

namespace octile {

CUtensorMap make_tensor_map(const Matrices& matrices, int box_columns, int box_rows,
                            bool reads_ahead) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled", 12000);
  if (!encode) fail(OCTILE_UNSUPPORTED, "the driver has no cuTensorMapEncodeTiled; update it");
  const int bytes = matrices.element_bytes;
  const auto type = bytes == 4   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = box_columns * bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_columns * bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto promotion =
      reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  // A dimension of one may come with any stride, which the driver would check all the same.
  const auto stride = [&](int64_t size, int64_t elements) -> cuuint64_t {
    return (size > 1 ? elements : matrices.columns) * bytes;
  };
  const cuuint64_t sizes[] = {cuuint64_t(matrices.columns), cuuint64_t(matrices.rows),
                              cuuint64_t(matrices.count)};
  const cuuint64_t strides[] = {stride(matrices.rows, matrices.row_stride),
                                stride(matrices.count, matrices.matrix_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto try_encode = [&] {
    return encode(&map, type, 3, const_cast<void*>(matrices.data), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = try_encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime binds one.
    int device;
    check_cuda(cudaGetDevice(&device), "find the current device");
    check_cuda(cudaSetDevice(device), "bind the device's context");
    result = try_encode();
  }
  if (result != CUDA_SUCCESS) {
    fail(OCTILE_CUDA_ERROR, "the driver refused a tensor map of ", matrices.count, " x ",
         matrices.rows, " x ", matrices.columns, " with error ", result);
  }
  return map;
}

}  // namespace octile
