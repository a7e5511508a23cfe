#include "cuda/linear/ops.h"

#include "cuda/linear/kernels.h"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {

Kernels kernels_of(const Format& format) {
  switch (format.id) {
#define TQ_GGML(name)  \
  case FormatId::name: \
    return ggml_kernels<part_of(FormatId::name)>(format.id);
#define TQ_FPX(name, e, m) \
  case FormatId::name:     \
    return fpx_kernels<1 + e + m>();
    TQ_CUDA_FORMATS(TQ_GGML)
    TQ_FPX_FORMATS(TQ_FPX)
#undef TQ_GGML
#undef TQ_FPX
    default:
      throw std::runtime_error(
          std::string(format.name) +
          " has no kernels for cuda; torchqkern.info() lists the devices of each format");
  }
}

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  kernels_of(shape.format).pack(queue, shape, data, packed);
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  kernels_of(shape.format).unpack(queue, shape, packed, data);
}

void decode_rows(const Queue& queue, const Weight& weight, const Indices& ids, int64_t count,
                 DType dtype, void* out) {
  const Format& format = weight.shape.format;
  kernels_of(format).decode_rows(
      queue, {weight, ids, count, out, dtype, fpx::Decoder::of(format, DType::f16)});
}

}  // namespace tq::cuda
