// The tensor-core kernels for FP16 queries.
#include "cuda/attention/decode_kernel.cuh"
#include "cuda/attention/mma_kernel.cuh"
#include "cuda/attention/wgmma_kernel.cuh"

namespace tq::cuda::attention {

template void launch_mma_attention<DType::f16>(const Queue&, const Grid&, const Arguments&, int);
template void launch_wgmma_attention<DType::f16>(const Queue&, const Grid&, const Arguments&, int);
template void launch_decode_attention<DType::f16>(const Queue&, const Grid&, const Arguments&, int);

}  // namespace tq::cuda::attention
