#include "cuda/attention/plan.h"

namespace tq::cuda::attention {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, by the driver for each block

// Rows for each sequence and KV head, from which a pass over the cache is repaid.
constexpr int kRowsToExpand = 256;

// `alignment` is that of every row.
bool is_aligned(const Cache& cache, int alignment) {
  return (reinterpret_cast<uintptr_t>(cache.data) | cache.page_stride | cache.head_stride |
          cache.row_stride | RowFormat::of(cache.format, cache.dim).row_bytes) %
             alignment ==
         0;
}

bool is_direct(const Cache& cache, DType dtype) {
  return cache.format == float_format(dtype).id && is_aligned(cache, 16);
}

// The copy engine is told of no stride of 0.
bool is_boxable(const Problem& p, const Cache& cache) {
  return !p.is_paged() && is_direct(cache, p.dtype) && (p.keys == 1 || cache.row_stride) &&
         (p.kv_heads == 1 || cache.head_stride) && (p.sequences == 1 || cache.page_stride);
}

bool is_for_decode_kernel(const Cache& cache, DType dtype, int dim) {
  const RowFormat row = RowFormat::of(cache.format, dim);
  const bool is_tuned = row.is_quantized && !row.has_offset && !row.has_table &&
                        (row.code_bits == 8 || row.code_bits == 4);
  return cache.dim == dim && (is_direct(cache, dtype) || (is_tuned && is_aligned(cache, 4) &&
                                                          cache.row_stride == row.row_bytes));
}

// All rows of one of its blocks must see the same keys.
bool is_for_decode_kernel(const Problem& p, const Tiling& t) {
  const Strides& query = p.query_strides;
  return p.queries == (p.is_paged() ? p.sequences : 1) &&
         (!p.mask.data || (p.mask.is_boolean && is_same_for_all_rows(p.mask))) &&
         (reinterpret_cast<uintptr_t>(p.query) | query.batch | query.head | query.query) % 4 == 0 &&
         is_for_decode_kernel(p.key, p.dtype, t.dim) &&
         is_for_decode_kernel(p.value, p.dtype, t.dim);
}

int64_t mean_rows(const Problem& p) {
  return ceil_div(int64_t{p.queries} * p.group(), p.is_paged() ? p.sequences : 1);
}

int64_t expanded_row_bytes(const Problem& p, const Cache& cache) {
  return round_up(cache.dim, 8) * size_of(p.dtype);
}

// The aligned chunks that a row can touch, and the word after. An odd number spreads the banks.
int stage_stride(const Cache& cache) {
  const RowFormat format = RowFormat::of(cache.format, round_up(cache.dim, 8));
  return 16 * (ceil_div(15 + format.row_bytes + 1, 16) | 1);
}

// Whether it is worth taking, for a tiling that is possible.
bool suits(const Problem& p, const Tiling& t) {
  if (t.engine == Engine::wgmma)
    return mean_rows(p) > (expansion_for(p, t).heads ? kRowsToExpand - 1 : t.rows() / 2);
  if (t.engine != Engine::decode) return true;
  // Each block of a group reads the keys again, which costs less than decoding them the other way.
  const bool is_float = is_direct(p.key, p.dtype) && is_direct(p.value, p.dtype);
  return p.group() / block_rows(p, t) <= (is_float ? 1 : 2) &&
         (!p.is_paged() || p.paging.page_size >= t.warp_keys);
}

// The first engine and size that suit.
int choose_tiling(const Device& device, const Problem& p) {
  int chosen = -1;
  for (int tiling = 0; tiling < kTilingCount; ++tiling) {
    const Tiling& t = kTilings[tiling];
    if (chosen >= 0 && (t.engine != kTilings[chosen].engine || t.dim > kTilings[chosen].dim)) break;
    if (!is_possible(device, p, tiling) || !suits(p, t)) continue;
    // Two blocks of a smaller tiling do less work than one that is mostly padding.
    if (chosen < 0 || mean_rows(p) <= std::min(2 * t.rows(), kTilings[chosen].rows() / 2))
      chosen = tiling;
  }
  return chosen;
}

// Deals out shared memory.
struct Taker {
  Layout& layout;

  int operator()(int bytes) const {
    layout.bytes += round_up(bytes, 16);
    return layout.bytes - round_up(bytes, 16);
  }
};

void lay_out_tiles(Layout& layout, const Problem& p, const Tiling& t) {
  const Taker take{layout};
  take(t.rows() * t.row_bytes());
  for (auto [cache, place] : {std::pair{&p.key, &layout.key}, {&p.value, &layout.value}}) {
    const bool is_staged = !is_direct(*cache, p.dtype);
    // A decoded tile is used up before the next is decoded.
    place->tile =
        is_staged && layout.key.is_staged() ? layout.key.tile : take(t.keys() * t.row_bytes());
    place->stage_stride = is_staged ? stage_stride(*cache) : 0;
    place->stage = take(t.keys() * place->stage_stride);
    // Rows of floats would all begin in one bank.
    const RowFormat format = RowFormat::of(cache->format, cache->dim);
    place->is_one_span =
        format.is_quantized && !p.is_paged() && cache->row_stride == format.row_bytes;
    if (place->is_one_span) place->stage_stride = format.row_bytes;
  }
  layout.addresses = take(4 * t.keys() * sizeof(void*));
  if (p.mask.data)
    layout.bias = take(4 * t.bias_stride() * (is_same_for_all_rows(p.mask) ? 1 : t.rows()));
}

// Blocks of a quantized row keep their place within a chunk.
int slot_bytes(const Cache& cache, const Tiling& t) {
  const RowFormat format = RowFormat::of(cache.format, cache.dim);
  return format.is_quantized ? round_up(t.warp_keys * format.row_bytes, 16) + 16
                             : t.warp_keys * t.row_bytes();
}

}  // namespace

int block_rows(const Problem& p, const Tiling& t) {
  int rows = t.rows();
  while (t.engine == Engine::decode && p.group() % rows) --rows;
  return rows;
}

int64_t row_blocks(const Problem& p, const Tiling& t) {
  const int64_t all = int64_t{p.queries} * p.group(), rows = block_rows(p, t);
  if (!p.is_paged()) return ceil_div(all, rows) * p.sequences;
  return all / rows + (t.engine == Engine::decode ? 0 : p.sequences);
}

Expansion expansion_for(const Problem& p, const Tiling& t) {
  const bool is_wgmma = t.engine == Engine::wgmma;
  if (p.keys == 0 || t.merges_itself() || (!is_wgmma && mean_rows(p) < kRowsToExpand)) return {};
  const auto is_needed = [&](const Cache& cache) {
    return !(is_wgmma ? is_boxable(p, cache) : is_direct(cache, p.dtype));
  };
  Expansion e{is_needed(p.key), is_needed(p.value)};
  if (!e.keys && !e.values) return {};
  if (p.is_paged()) e.keys = e.values = true;  // they share the table
  const double head_bytes =
      double(p.sequences) * p.keys *
      (e.keys * expanded_row_bytes(p, p.key) + e.values * expanded_row_bytes(p, p.value));
  const int most = std::min<double>(p.scratch_budget / head_bytes, p.kv_heads);
  if (most == 0) return {};
  e.heads = ceil_div(p.kv_heads, ceil_div(p.kv_heads, most));
  return e;
}

Problem expanded(Problem p, const Expansion& e) {
  const auto dense = [&](const Cache& cache) {
    const int64_t row = expanded_row_bytes(p, cache), head = row * p.keys;
    return Cache{nullptr, float_format(p.dtype).id, cache.dim, head * e.heads, head, row};
  };
  if (e.keys) p.key = dense(p.key);
  if (e.values) p.value = dense(p.value);
  if (e.heads) p.paging.table = {};
  return p;
}

Layout layout_of(const Problem& p, const Tiling& t) {
  Layout layout{};
  const Taker take{layout};
  if (t.engine == Engine::fma) {
    take(4 * t.rows() * round_up(p.key.dim, kKvBlock));
    layout.key.tile = layout.value.tile = take(4 * t.keys() * (kFmaColumns + 4));
    layout.bias = take(4 * t.rows() * t.keys());
    return layout;
  }
  if (t.engine == Engine::decode) {
    layout.value.stage = slot_bytes(p.key, t);
    layout.slot = layout.value.stage + slot_bytes(p.value, t);
    take(t.key_warps * kDecodeStages * layout.slot);
    return layout;
  }
  if (t.engine == Engine::wgmma) {
    take(t.rows() * t.dim_bytes());
    layout.key.tile = take(kWgmmaStages * t.keys() * t.dim_bytes());
    layout.value.tile = take(kWgmmaStages * t.keys() * t.dim_bytes());
    layout.barriers = take(kWgmmaBarriers * sizeof(uint64_t));
    layout.work = take(kWorkBytes);
  } else {
    lay_out_tiles(layout, p, t);
  }
  layout.rows = take(t.rows() * sizeof(Row));
  layout.spoiled = take(2 * t.keys() * sizeof(uint16_t));
  if (p.logit_offsets) layout.offsets = take(4 * t.rows());
  // In the end, warps that split the keys hand their sums to the first.
  layout.bytes = std::max(layout.bytes, (t.key_warps - 1) * kWarpSize * 4 * (t.dim / 2 + 4));
  return layout;
}

bool is_possible(const Device& device, const Problem& p, int tiling) {
  if (tiling == kFmaTiling) return true;
  if (tiling < 0 || tiling >= kTilingCount) return false;
  const Tiling& t = kTilings[tiling];
  if ((p.dtype == DType::f32) != (t.engine == Engine::tf32)) return false;
  if (p.dtype != DType::f16 && device.level < Level::sm80) return false;
  if (std::max(p.key.dim, p.value.dim) > t.dim) return false;
  if (t.engine == Engine::decode && !is_for_decode_kernel(p, t)) return false;
  const Expansion expansion = expansion_for(p, t);
  if (t.engine == Engine::wgmma) {
    const bool can_copy = expansion.heads || (is_boxable(p, p.key) && is_boxable(p, p.value));
    if (device.level != Level::sm90a || p.keys == 0 || !can_copy) return false;
  }
  return layout_of(expanded(p, expansion), t).bytes <= device.shared_bytes;
}

// Keys are split until one wave of blocks fills the card. In decoding, that many blocks with a tile
// or two in flight each are what keeps memory busy.
Plan choose_plan(const Device& device, const Problem& p) {
  const int tiling = choose_tiling(device, p);
  const Tiling& t = kTilings[tiling];
  const int bytes = layout_of(expanded(p, expansion_for(p, t)), t).bytes;
  const int fitting = (device.shared_bytes + kReservedBytes) / (bytes + kReservedBytes);
  const int room = device.multiprocessors * std::min(fitting, t.resident_at(device.level));
  const int64_t seen = p.window ? std::min<int64_t>(p.keys, int64_t{p.window} + t.rows()) : p.keys;
  const int64_t steps = std::max<int64_t>(ceil_div(seen, t.keys()), 1);
  const int most = std::clamp<int64_t>(room / (row_blocks(p, t) * p.kv_heads), 1, kMaxSplits);
  if (p.is_paged() && t.merges_itself())
    return {tiling, int(std::clamp<int64_t>(steps / least_split_steps(t.rows()), 1, most))};
  return {tiling, splits_for(steps, t.rows(), most)};
}

std::optional<Plan>& forced_plan() {
  thread_local std::optional<Plan> plan;
  return plan;
}

Plan& last_plan() {
  thread_local Plan plan;
  return plan;
}

}  // namespace tq::cuda::attention
