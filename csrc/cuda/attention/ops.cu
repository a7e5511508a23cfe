// Launches attention, and merges what the splits of the keys leave.
#include <bit>
#include <cfloat>

#include "cuda/attention/kernels.cuh"

namespace tq::cuda::attention {
namespace {

struct Merging {
  Arguments a;
  int lanes;  // that share the splits of four columns: a power of two
};

__global__ void merge_kernel(const __grid_constant__ Merging m) {
  follow_earlier_kernels();
  const Arguments& a = m.a;
  const int fours = ceil_div(a.value.dim, 4), first = threadIdx.x % m.lanes;
  const int64_t item = thread_item() / m.lanes, row = item / fours;
  const int column = item % fours * 4;
  const bool exists = row < a.output_rows();

  Softmax softmax;
  float4 sum = {};
  const auto absorb = [&](const Softmax& other, float4 theirs) {
    const float2 f = softmax.absorb(other);
    sum = {sum.x * f.x + theirs.x * f.y, sum.y * f.x + theirs.y * f.y, sum.z * f.x + theirs.z * f.y,
           sum.w * f.x + theirs.w * f.y};
  };
#pragma unroll 4
  for (int split = first; exists && split < a.splits; split += m.lanes) {
    const float* partial = a.partial(row, split);
    absorb({partial[0], partial[1]}, *reinterpret_cast<const float4*>(partial + 4 + column));
  }
  for (int bit = 1; bit < m.lanes; bit *= 2) {
    const auto theirs = [&](float value) { return ptx::shuffle_xor(value, bit); };
    const Softmax other{theirs(softmax.maximum), theirs(softmax.total)};
    absorb(other, {theirs(sum.x), theirs(sum.y), theirs(sum.z), theirs(sum.w)});
  }
  if (!exists || first > 0) return;
  const int head = (a.is_paged() ? row : row / a.queries) % a.query_heads;
  const float factor = softmax.finish(a, head, column == 0 ? a.logsumexp + row : nullptr);
  store_two(a.output, a.dtype, row, column, a.value.dim, {sum.x * factor, sum.y * factor});
  store_two(a.output, a.dtype, row, column + 2, a.value.dim, {sum.z * factor, sum.w * factor});
}

}  // namespace

void attend(const Queue& queue, Scratch& scratch, const Problem& p) {
  if (p.output_rows() == 0) return;
  const Plan plan = last_plan() = forced_plan() ? *forced_plan() : choose_plan(queue.device, p);
  if (!is_possible(queue.device, p, plan.tiling) || plan.splits < 1 || plan.splits > kMaxSplits) {
    throw std::runtime_error("the forced plan does not fit this device and problem");
  }
  const bool is_fp32 = plan.tiling == kFp32Tiling;
  const int64_t blocks = row_blocks(p, is_fp32 ? kFp32Rows : kTilings[plan.tiling].rows());
  Arguments a{p,
              RowFormat::of(p.key.format, p.key.dim),
              RowFormat::of(p.value.format, p.value.dim),
              layout_of(p, plan.tiling),
              p.softcap != 0
                  ? float(std::clamp<double>(double{p.scale} / p.softcap, -FLT_MAX, FLT_MAX))
                  : p.scale,
              p.group(),
              int(blocks),
              plan.splits};
  if (plan.splits > 1)
    a.partials = scratch.take<float>(p.output_rows() * plan.splits * a.partial_stride());

  const Grid grid{.blocks = blocks * p.kv_heads * plan.splits,
                  .threads = is_fp32 ? kFp32Threads : kTilings[plan.tiling].threads(),
                  .shared_bytes = a.layout.bytes,
                  .starts_early = true};
  if (is_fp32) {
    launch_fp32_attention(queue, grid, a);
  } else if (p.dtype == DType::f16) {
    launch_attention<DType::f16>(queue, grid, a, plan.tiling);
  } else {
    launch_attention<DType::bf16>(queue, grid, a, plan.tiling);
  }
  if (plan.splits == 1) return;
  const int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(plan.splits, 4)), kWarpSize);
  launch<merge_kernel>(queue,
                       early_grid_for_items(p.output_rows() * ceil_div(p.value.dim, 4) * lanes),
                       Merging{a, lanes});
}

}  // namespace tq::cuda::attention
