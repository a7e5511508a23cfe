// The shape of a packed weight on CUDA. The CPU library checks it too, for traced tensors, so this
// includes none of CUDA's headers.
#pragma once

#include <array>

#include "cuda/linear/weight.h"

namespace tq::cuda {

// The Layout of common/weight_checks.h: (strips, chunks, 16 bytes). Its rank tells it from the
// CPU's.
struct Tiles {
  static constexpr int kDims = 3;

  static constexpr std::array<int64_t, kDims> matrix(const Format& format, int rows, int columns) {
    const WeightShape shape{format, 1, rows, columns};
    return {shape.row_tiles(), shape.strip_bytes() / 16, 16};
  }
};

}  // namespace tq::cuda
