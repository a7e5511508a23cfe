// A residual's sum and the norms around it, with a block for each token.
//
// Each thread loads eight numbers of every operand at once, so a token waits for memory one time.
#include "cuda/layer/norm.cuh"

namespace tq::cuda::layer {
namespace {

struct Piece {
  Eight x, update, update_weight, weight;
};

// FP32 pieces take twice the registers.
constexpr int most_threads(DType type) { return type == DType::f32 ? 512 : 1024; }

// Unaligned rows of all types share the instance for FP32.
template <DType T, bool IsAligned>
__global__ void __launch_bounds__(most_threads(T), 1)
    add_norm_kernel(const __grid_constant__ AddNorm a) {
  const DType dtype = IsAligned ? T : a.dtype;
  if (blockIdx.x == 0) {
    prefetch(a.update_norm.weight, dtype, a.size);
    prefetch(a.norm.weight, dtype, a.size);
  }
  follow_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x} * a.size;
  const Pieces pieces(a.size, [&](int column) {
    const auto load = [&](const void* data, int64_t start) {
      return Eight::load<IsAligned>(data, dtype, start, column, a.size);
    };
    return Piece{load(a.x, row), load(a.update, row), load(a.update_norm.weight, 0),
                 load(a.norm.weight, 0)};
  });

  float update_factor = 1;
  if (a.update_norm.weight) {
    float squares = 0;
    pieces.for_each([&](const Piece& p, int) {
      squares += dot(p.update.floats(dtype), p.update.floats(dtype));
    });
    update_factor = norm_factor(a.update_norm, block_sum(squares, 0), a.size);
  }
  const auto sum_of = [&](const Piece& p) {
    if (!a.update) return p.x;
    Eight::Floats sum = p.x.floats(dtype), update = p.update.floats(dtype);
    if (a.update_norm.weight)
      update = normed(update, update_factor, a.update_norm, p.update_weight.floats(dtype));
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) sum[i] = fmaf(a.scale, update[i], sum[i]);
    return Eight::rounded(sum, dtype);
  };

  float squares = 0;
  pieces.for_each([&](const Piece& p, int column) {
    const Eight sum = sum_of(p);
    if (a.update) sum.store<IsAligned>(a.sum, dtype, row, column, a.size);
    squares += dot(sum.floats(dtype), sum.floats(dtype));
  });
  if (!a.norm.weight) return;
  const float factor = norm_factor(a.norm, block_sum(squares, 1), a.size);
  pieces.for_each([&](const Piece& p, int column) {
    const Eight y = Eight::rounded(
        normed(sum_of(p).floats(dtype), factor, a.norm, p.weight.floats(dtype)), dtype);
    y.store<IsAligned>(a.normed, dtype, row, column, a.size);
  });
}

template <DType T, bool IsAligned>
void launch_add_norm(const Queue& queue, const AddNorm& a) {
  launch<add_norm_kernel<T, IsAligned>>(queue,
                                        {.blocks = a.tokens,
                                         .threads = threads_for_row(a.size, most_threads(T)),
                                         .shared_bytes = 2 * kSumBytes,
                                         .starts_early = true},
                                        a);
}

}  // namespace

void add_norm(const Queue& queue, const AddNorm& a) {
  if (a.size == 0 || (!a.update && !a.norm.weight)) return;
  const void* const all[] = {a.x, a.update, a.update_norm.weight, a.norm.weight, a.sum, a.normed};
  for (const void* data : all) {
    if (!is_aligned<kPieceColumns>(data, a.dtype, a.size))
      return launch_add_norm<DType::f32, false>(queue, a);
  }
  if (a.dtype == DType::f16) return launch_add_norm<DType::f16, true>(queue, a);
  if (a.dtype == DType::bf16) return launch_add_norm<DType::bf16, true>(queue, a);
  launch_add_norm<DType::f32, true>(queue, a);
}

}  // namespace tq::cuda::layer
