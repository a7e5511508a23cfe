#include "cuda/linear/decode/kernel.cuh"

namespace tq::cuda::decode {

template void launch_kernel<DType::f16>(const Queue&, const Product&);

}  // namespace tq::cuda::decode
