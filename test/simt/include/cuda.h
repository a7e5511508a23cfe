// The driver's tensor maps, for four dimensions of 64-bit units.
#pragma once

#include <cstdint>

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT64,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
};

struct CUtensorMap {
  const uint8_t* data;
  uint64_t sizes[4], strides[3];
  uint32_t box_units, box_rows;
  bool swizzled;
};

// Refuses what the driver's manual says that it refuses.
inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int, void* data,
                                       const cuuint64_t* sizes, const cuuint64_t* strides,
                                       const cuuint32_t* box, const cuuint32_t*, int, int swizzle,
                                       int, int) {
  *map = {static_cast<const uint8_t*>(data),
          {sizes[0], sizes[1], sizes[2], sizes[3]},
          {strides[0], strides[1], strides[2]},
          box[0],
          box[1],
          swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  bool is_valid = (reinterpret_cast<uintptr_t>(data) | 8 * box[0]) % 16 == 0 && box[0] && box[1] &&
                  box[0] <= (map->swizzled ? 16 : 256) && box[1] <= 256;
  for (const uint64_t size : map->sizes) is_valid &= size > 0 && size <= uint64_t{1} << 32;
  for (const uint64_t stride : map->strides) is_valid &= stride % 16 == 0 && stride >> 40 == 0;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
