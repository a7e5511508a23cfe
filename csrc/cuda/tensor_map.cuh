// Describes a tensor to Hopper's tensor copy engine, for ptx::copy_box.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

namespace tq::cuda {

// Places within a row are counted in units of so many bytes. A box has up to 256 along each axis.
inline constexpr int kBoxUnit = 8;

struct BoxAxis {
  int64_t size = 1;
  int64_t stride = 0;  // in bytes; a multiple of 16
};

// (stacks, matrices, rows, row_bytes), where none is 0.
struct BoxedTensor {
  const void* data;  // aligned to 16 bytes
  int64_t row_bytes;
  BoxAxis rows, matrices, stacks;
  // What one copy moves, from one matrix. The part outside it arrives as zeros.
  int box_rows, box_bytes;
  bool swizzled = false;  // for boxes of 128 bytes a row; see swizzled_offset()
};

inline CUtensorMap make_tensor_map(const BoxedTensor& tensor) {
  // Looked up at run time, so that the library loads on machines with no driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "looking for the tensor copy engine");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
          "looking for the tensor copy engine");
#endif
    if (function == nullptr) throw std::runtime_error("the CUDA driver is older than 12.0");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t sizes[4] = {cuuint64_t(tensor.row_bytes / kBoxUnit)}, strides[3];
  int64_t extent = round_up(tensor.row_bytes, 16);  // what an axis of one entry gets as its stride
  int axis = 0;
  for (const auto& [size, stride] : {tensor.rows, tensor.matrices, tensor.stacks}) {
    strides[axis] = size > 1 ? stride : extent;
    extent = strides[axis] * size;
    sizes[++axis] = size;
  }
  const cuuint32_t box[] = {cuuint32_t(tensor.box_bytes / kBoxUnit), cuuint32_t(tensor.box_rows), 1,
                            1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4, const_cast<void*>(tensor.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             tensor.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA driver error " + std::to_string(status) +
                             " while describing a tensor to the copy engine");
  }
  return map;
}

}  // namespace tq::cuda
