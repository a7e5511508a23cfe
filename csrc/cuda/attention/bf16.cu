// The tensor-core kernels for BF16 queries.
#include "cuda/attention/mma_kernel.cuh"

namespace tq::cuda::attention {

template void launch_attention<DType::bf16>(const Queue&, const Grid&, const Arguments&, int);

}  // namespace tq::cuda::attention
