// The driver's tensor maps, for two dimensions of 32-bit words.
#pragma once

#include <cstdint>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT32,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
};

struct CUtensorMap {
  const uint8_t* data;
  uint64_t row_words, rows, row_stride;
  uint32_t box_words, box_rows;
  bool swizzled;
};

// Refuses what the driver's manual says that it refuses.
inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int, void* data,
                                       const cuuint64_t* sizes, const cuuint64_t* strides,
                                       const cuuint32_t* box, const cuuint32_t*, int, int swizzle,
                                       int, int) {
  *map = {static_cast<const uint8_t*>(data),    sizes[0], sizes[1], strides[0], box[0], box[1],
          swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  const bool aligned = (reinterpret_cast<uintptr_t>(data) | strides[0] | 4 * box[0]) % 16 == 0;
  const bool fits = box[0] <= (map->swizzled ? 32 : 256) && box[1] <= 256;
  return aligned && fits && sizes[0] && sizes[1] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
