#include "cuda/attention/backward_kernel.cuh"

namespace tq::cuda::attention {
namespace {

constexpr int kDims[] = {64, 128, 256};

// Of the first that holds the heads; past the last if none does.
int dim_index(const Problem& p) {
  return std::ranges::lower_bound(kDims, std::max(p.key.dim, p.value.dim)) - kDims;
}

bool is_aligned(const Cache& c) {
  return are_chunks(2 * c.dim | c.page_stride | c.head_stride | c.row_stride, c.data);
}

template <DType T, int Dim>
void launch_passes(const Queue& queue, const Problem& p, const Gradients& gradients) {
  constexpr Tiling tiling = backward_tiling(Dim);
  const Backward b{Arguments::of(p, tiling, 1), gradients};
  Grid grid{.blocks = int64_t{b.a.row_blocks} * p.kv_heads,
            .threads = tiling.threads(),
            .shared_bytes = BackwardLayout{tiling}.bytes(),
            .starts_early = true};
  launch<backward_kernel<T, Dim, false>>(queue, grid, b);
  if (!gradients.key) return;
  grid.blocks = int64_t{ceil_div(p.keys, tiling.rows())} * p.sequences * p.kv_heads *
                ceil_div(Dim, kBackwardColumns);
  launch<backward_kernel<T, Dim, true>>(queue, grid, b);
}

}  // namespace

bool has_backward(const Device& device, const Problem& p) {
  const Strides& query = p.query_strides;
  const size_t index = dim_index(p);
  return index < std::size(kDims) && p.output_rows() > 0 && p.keys > 0 &&
         (p.dtype == DType::f16 || device.level >= Level::sm80) &&
         BackwardLayout{backward_tiling(kDims[index])}.bytes() <= device.shared_bytes &&
         are_chunks(query.batch | query.head | query.query, p.query, p.output) &&
         is_aligned(p.key) && is_aligned(p.value);
}

void attend_backward(const Queue& queue, const Problem& p, const Gradients& gradients) {
  with_index<std::size(kDims)>(dim_index(p), [&](auto index) {
    constexpr int kDim = kDims[decltype(index)::value];
    (p.dtype == DType::f16 ? launch_passes<DType::f16, kDim>
                           : launch_passes<DType::bf16, kDim>)(queue, p, gradients);
  });
}

}  // namespace tq::cuda::attention
