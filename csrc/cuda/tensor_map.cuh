// Describes a matrix to Hopper's tensor copy engine, for ptx::copy_box.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

namespace tq::cuda {

struct BoxedMatrix {
  const void* data;    // aligned to 16 bytes
  int64_t rows;        //
  int64_t row_words;   // columns are counted in 32-bit words
  int64_t row_stride;  // in bytes; a multiple of 16
  int box_rows;        // what one copy moves; the part outside the matrix arrives as zeros
  int box_words;       //
  bool swizzled;       // for boxes of 128 bytes a row; see swizzled_offset()
};

inline CUtensorMap make_tensor_map(const BoxedMatrix& matrix) {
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

  const cuuint64_t sizes[] = {cuuint64_t(matrix.row_words), cuuint64_t(matrix.rows)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.row_stride)};
  const cuuint32_t box[] = {cuuint32_t(matrix.box_words), cuuint32_t(matrix.box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<void*>(matrix.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             matrix.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA driver error " + std::to_string(status) +
                             " while describing a tensor to the copy engine");
  }
  return map;
}

}  // namespace tq::cuda
