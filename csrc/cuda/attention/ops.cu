// Launches attention and, after a kernel for many rows, merges what the splits of the keys leave.
#include <bit>
#include <cfloat>

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merge.cuh"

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

  Partial all;
#pragma unroll 4
  for (int split = first; exists && split < a.splits; split += m.lanes)
    all.absorb(Partial::load(a, row, split, column));
  for (int bit = 1; bit < m.lanes; bit *= 2) {
    const auto theirs = [&](auto value) { return Exchange::shuffled(value, bit); };
    all.absorb({{theirs(all.softmax.maximum), theirs(all.softmax.total)}, theirs(all.sum)});
  }
  if (!exists || first > 0) return;
  const int head = (a.is_paged() ? row : row / a.queries) % a.query_heads;
  store_output(a, row, column, all.finish(a, head, column == 0 ? a.logsumexp + row : nullptr));
}

void merge_and_rotate(const Queue& queue, const Arguments& a) {
  if (a.splits > 1) {
    const int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(a.splits, 4)), kWarpSize);
    launch<merge_kernel>(queue,
                         early_grid_for_items(a.output_rows() * ceil_div(a.value.dim, 4) * lanes),
                         Merging{a, lanes});
  }
  if (a.output_rotation == 1) return;
  StridedRows rows{static_cast<uint8_t*>(a.output), float_format(a.dtype).id, a.value.dim};
  rows.add_axis(a.output_rows(), a.value.dim * size_of(a.dtype));
  hadamard(queue, rows, a.output_rotation, a.output);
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
              plan.splits,
              merges_itself(plan.tiling)};
  if (a.splits > 1 || a.rotates_itself())
    a.partials = scratch.take<float>(p.output_rows() * a.partial_slots() * a.partial_stride());
  if (a.splits > 1 && a.merges_itself)
    a.arrivals = Arrivals(scratch, blocks * p.kv_heads * (a.split_groups() + 1));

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
  if (!a.merges_itself) merge_and_rotate(queue, a);
}

}  // namespace tq::cuda::attention
