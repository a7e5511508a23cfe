// The kernels of the GGML formats of part TQ_PART.
#include "cuda/linear/ggml/ranges_kernel.cuh"
#include "cuda/linear/ggml/repack.h"
#include "cuda/linear/kernels.h"
#include "cuda/linear/launch_matmul.cuh"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {
namespace {

template <FormatId Id>
Kernels kernels_if_compiled_here() {
  using F = Described<Id>;
  if constexpr (part_of(Id) == TQ_PART) {
    using Codec = ggml::Codec<Id>;
    static_assert(Codec::kBytes.stored() ==
                      kTileRows * kTileColumns * F::kBytes / F::kBlock + F::kCudaTilePadding,
                  "Python sizes a packed weight by the description's cuda_tile_padding");
    const auto pack = [](const Queue& queue, const WeightShape& shape, const uint8_t* data,
                         uint8_t* packed) {
      ggml::pack(queue, shape, data, packed);
      ggml::write_ranges<Codec>(queue, shape, packed);
    };
    return {pack, ggml::unpack, launch_rows<Codec>, launch_matmul<Codec>};
  } else {
    return {};
  }
}

}  // namespace

template <>
Kernels ggml_kernels<TQ_PART>(FormatId id) {
#define TQ_MATCH(name) \
  if (id == FormatId::name) return kernels_if_compiled_here<FormatId::name>();
  TQ_CUDA_FORMATS(TQ_MATCH)
#undef TQ_MATCH
  return {};
}

}  // namespace tq::cuda
