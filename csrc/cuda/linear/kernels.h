// The launchers of the kernels that depend on a weight's format.
#pragma once

#include "common/dtype.h"
#include "cuda/linear/weight.h"

namespace tq::cuda {

struct Matmul;
struct RowDecoding;

struct Kernels {
  void (*pack)(const Queue&, const WeightShape&, const uint8_t* data, uint8_t* packed);
  void (*unpack)(const Queue&, const WeightShape&, const uint8_t* packed, uint8_t* data);
  void (*decode_rows)(const Queue&, const RowDecoding&);
  // `dtype` is that of m.x. `tiling` indexes kTilings.
  void (*matmul)(const Queue&, const Matmul& m, DType dtype, int tiling);
};

// Throws for a format that has none.
Kernels kernels_of(const Format& format);

// Each width is compiled on its own, from fpx/instances.cu, so that they build in parallel.
template <int Bits>
Kernels fpx_kernels();

// Likewise each part of the GGML formats, from ggml/instances.cu.
inline constexpr int kGgmlParts = 6;
constexpr int part_of(FormatId id) { return static_cast<int>(id) % kGgmlParts; }

template <int Part>
Kernels ggml_kernels(FormatId id);

}  // namespace tq::cuda
