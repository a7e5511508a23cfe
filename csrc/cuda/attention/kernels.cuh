// The launchers of the attention kernels, which are compiled apart so that they build in parallel.
#pragma once

#include "cuda/attention/work.cuh"

namespace tq::cuda::attention {

// For the engines mma and tf32.
template <DType T>
void launch_mma_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling);
template <DType T>
void launch_wgmma_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling);
template <DType T>
void launch_decode_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling);
void launch_fma_attention(const Queue& queue, const Grid& grid, const Arguments& a);

// Writes the rows of `source` that a query of `p` may see to `target`, which is dense and of the
// query's type. It checks a paged problem's table and lengths on the way.
void expand(const Queue& queue, const Problem& p, const Cache& source, const Cache& target);

// Calls f with the tiling's index as a constant, if it has this engine.
template <Engine Wanted, class F>
void with_tiling(int tiling, F f) {
  with_index<kTilingCount>(tiling, [&](auto index) {
    if constexpr (kTilings[decltype(index)::value].engine == Wanted) f(index);
  });
}

}  // namespace tq::cuda::attention
