// Launches attention. A kernel for many rows may have an expansion of the cache before it, and
// after it a merge of what the splits of the keys leave.
#include <bit>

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
    all.absorb(Partial::load(a.partial(row, split), column));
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

template <DType T>
void launch_halves(const Queue& queue, const Grid& grid, const Arguments& a, int tiling) {
  const Engine engine = kTilings[tiling].engine;
  (engine == Engine::wgmma    ? launch_wgmma_attention<T>
   : engine == Engine::decode ? launch_decode_attention<T>
                              : launch_mma_attention<T>)(queue, grid, a, tiling);
}

void launch_kernel(const Queue& queue, const Arguments& a, int tiling) {
  const Grid grid{.blocks = int64_t{a.row_blocks} * a.kv_heads * a.splits,
                  .threads = kTilings[tiling].threads(),
                  .shared_bytes = a.layout.bytes,
                  .starts_early = true};
  if (tiling == kFmaTiling) return launch_fma_attention(queue, grid, a);
  if (a.dtype == DType::f32) return launch_mma_attention<DType::f32>(queue, grid, a, tiling);
  if (a.dtype == DType::f16) return launch_halves<DType::f16>(queue, grid, a, tiling);
  launch_halves<DType::bf16>(queue, grid, a, tiling);
}

// A few KV heads at a time, through the same memory. `a` is of the expanded problem.
void launch_in_pieces(const Queue& queue, Scratch& scratch, Problem p, const Expansion& expansion,
                      Arguments a, int tiling) {
  const auto room = [&](const Cache& c) {
    return scratch.take<uint8_t>(p.sequences * c.page_stride);
  };
  if (expansion.keys) a.key.data = room(a.key);
  if (expansion.values) a.value.data = room(a.value);
  for (const int all = p.kv_heads; a.first_kv_head < all; a.first_kv_head += a.kv_heads) {
    p.kv_heads = a.kv_heads = std::min(expansion.heads, all - a.first_kv_head);
    const auto provide = [&](bool is_expanded, Cache& stored, Cache& read) {
      if (is_expanded) expand(queue, p, stored, read);
      if (!is_expanded) read = stored;
      stored.data += p.kv_heads * stored.head_stride;
    };
    provide(expansion.keys, p.key, a.key);
    provide(expansion.values, p.value, a.value);
    launch_kernel(queue, a, tiling);
  }
}

}  // namespace

void attend(const Queue& queue, Scratch& scratch, const Problem& p) {
  if (p.output_rows() == 0) return;
  const Plan plan = last_plan() = forced_plan() ? *forced_plan() : choose_plan(queue.device, p);
  if (!is_possible(queue.device, p, plan.tiling) || plan.splits < 1 || plan.splits > kMaxSplits) {
    throw std::runtime_error("the forced plan does not fit this device and problem");
  }
  const Tiling& tiling = kTilings[plan.tiling];
  const Expansion expansion = expansion_for(p, tiling);
  Arguments a = Arguments::of(expanded(p, expansion), tiling, plan.splits);
  if (a.splits > 1 || a.rotates_itself())
    a.partials = scratch.take<float>(p.output_rows() * a.partial_slots() * a.partial_stride());
  if (a.splits > 1 && a.merges_itself)
    a.arrivals = Arrivals(scratch, int64_t{a.row_blocks} * p.kv_heads * (a.split_groups() + 1));

  if (expansion.heads) launch_in_pieces(queue, scratch, p, expansion, a, plan.tiling);
  if (!expansion.heads) launch_kernel(queue, a, plan.tiling);
  if (!a.merges_itself) merge_and_rotate(queue, a);
}

}  // namespace tq::cuda::attention
