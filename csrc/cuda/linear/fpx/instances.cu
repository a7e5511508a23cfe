// The FPx kernels for codes of TQ_BITS bits.
#include "cuda/linear/fpx/codec.cuh"
#include "cuda/linear/fpx/convert_kernels.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/launch_matmul.cuh"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {
namespace fpx {
namespace {

constexpr int kBits = TQ_BITS;

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  launch<pack_kernel<kBits>>(queue, grid_for_items(shape.tiles() * kWarpSize),
                             Conversion{shape, data, packed});
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  launch<unpack_kernel<kBits>>(queue, grid_for_items(shape.tiles() * kTileRows),
                               Conversion{shape, packed, data});
}

}  // namespace
}  // namespace fpx

template <>
Kernels fpx_kernels<TQ_BITS>() {
  using Codec = fpx::Codec<TQ_BITS>;
  return {fpx::pack, fpx::unpack, launch_rows<Codec>, launch_matmul<Codec>};
}

}  // namespace tq::cuda
