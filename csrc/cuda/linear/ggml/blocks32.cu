// The kernels of the GGML formats with 32 weights a block.
#include "cuda/linear/ggml/kernels.cuh"

namespace tq::cuda {

template Kernels ggml_kernels<FormatId::q4_0>();
template Kernels ggml_kernels<FormatId::q4_1>();
template Kernels ggml_kernels<FormatId::q5_0>();
template Kernels ggml_kernels<FormatId::q5_1>();
template Kernels ggml_kernels<FormatId::q8_0>();
template Kernels ggml_kernels<FormatId::iq4_nl>();
template Kernels ggml_kernels<FormatId::mxfp4>();

}  // namespace tq::cuda
