// The launchers of the attention kernels, which are compiled apart so that they build in parallel.
#pragma once

#include "cuda/attention/work.cuh"

namespace tq::cuda::attention {

template <DType T>
void launch_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling);

void launch_fp32_attention(const Queue& queue, const Grid& grid, const Arguments& a);

}  // namespace tq::cuda::attention
