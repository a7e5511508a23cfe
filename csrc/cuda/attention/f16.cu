// The tensor-core kernels for FP16 queries.
#include "cuda/attention/mma_kernel.cuh"

namespace tq::cuda::attention {

template void launch_attention<DType::f16>(const Queue&, const Grid&, const Arguments&, int);

}  // namespace tq::cuda::attention
