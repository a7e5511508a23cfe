// The kernels of the GGML formats with 256 weights a block.
#include "cuda/linear/ggml/kernels.cuh"

namespace tq::cuda {

template Kernels ggml_kernels<FormatId::q2_k>();
template Kernels ggml_kernels<FormatId::q3_k>();
template Kernels ggml_kernels<FormatId::q4_k>();
template Kernels ggml_kernels<FormatId::q5_k>();
template Kernels ggml_kernels<FormatId::q6_k>();
template Kernels ggml_kernels<FormatId::iq4_xs>();

}  // namespace tq::cuda
