// The tensor-core kernels for FP32 queries.
#include "cuda/attention/mma_kernel.cuh"

namespace tq::cuda::attention {

template void launch_mma_attention<DType::f32>(const Queue&, const Grid&, const Arguments&, int);

}  // namespace tq::cuda::attention
