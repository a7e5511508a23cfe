#include "cuda/attention/plan.h"

namespace tq::cuda::attention {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, by the driver for each block

bool is_direct(const Cache& cache, DType dtype) {
  const RowFormat format = RowFormat::of(cache.format, cache.dim);
  const int64_t bits = reinterpret_cast<uintptr_t>(cache.data) | cache.page_stride |
                       cache.head_stride | cache.row_stride | format.row_bytes;
  return !format.is_quantized && format.dtype == dtype && bits % 16 == 0;
}

// The aligned chunks that a row can touch, and the word after. An odd number spreads the banks.
int stage_stride(const Cache& cache) {
  const RowFormat format = RowFormat::of(cache.format, round_up(cache.dim, 8));
  return 16 * (ceil_div(15 + format.row_bytes + 1, 16) | 1);
}

int rows_of(int tiling) { return tiling == kFp32Tiling ? kFp32Rows : kTilings[tiling].rows(); }

int choose_tiling(const Device& device, const Problem& p) {
  const int64_t rows = ceil_div(int64_t{p.queries} * p.group(), p.is_paged() ? p.sequences : 1);
  int chosen = kFp32Tiling;
  for (int tiling = 0; tiling < kTilingCount; ++tiling) {
    if (!is_possible(device, p, tiling)) continue;
    const Tiling& t = kTilings[tiling];
    if (chosen != kFp32Tiling && t.dim > kTilings[chosen].dim) break;
    // Two blocks of a smaller tiling do less work than one that is mostly padding.
    if (chosen == kFp32Tiling || rows <= std::min(2 * t.rows(), kTilings[chosen].rows() / 2))
      chosen = tiling;
  }
  return chosen;
}

}  // namespace

int64_t row_blocks(const Problem& p, int rows) {
  const int64_t all = int64_t{p.queries} * p.group();
  return p.is_paged() ? all / rows + p.sequences : ceil_div(all, rows) * p.sequences;
}

Layout layout_of(const Problem& p, int tiling) {
  Layout layout{};
  const auto take = [&](int bytes) {
    layout.bytes += round_up(bytes, 16);
    return layout.bytes - round_up(bytes, 16);
  };
  if (tiling == kFp32Tiling) {
    take(4 * kFp32Rows * round_up(p.key.dim, kKvBlock));
    layout.key.tile = layout.value.tile = take(4 * kFp32Keys * (kFp32Columns + 4));
    layout.bias = take(4 * kFp32Rows * kFp32Keys);
    return layout;
  }
  const Tiling& t = kTilings[tiling];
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
  layout.rows = take(t.rows() * sizeof(Row));
  layout.addresses = take(4 * t.keys() * sizeof(void*));
  layout.spoiled = take(2 * t.keys() * sizeof(uint16_t));
  if (p.mask.data)
    layout.bias = take(4 * t.bias_stride() * (is_same_for_all_rows(p.mask) ? 1 : t.rows()));
  if (p.logit_offsets) layout.offsets = take(4 * t.rows());
  // In the end, warps that split the keys hand their sums to the first.
  layout.bytes = std::max(layout.bytes, (t.key_warps - 1) * kWarpSize * 4 * (t.dim / 2 + 4));
  return layout;
}

bool is_possible(const Device& device, const Problem& p, int tiling) {
  if (tiling == kFp32Tiling) return true;
  if (tiling < 0 || tiling >= kTilingCount) return false;
  if (p.dtype == DType::f32 || (p.dtype == DType::bf16 && device.level < Level::sm80)) return false;
  return std::max(p.key.dim, p.value.dim) <= kTilings[tiling].dim &&
         layout_of(p, tiling).bytes <= device.shared_bytes;
}

// Keys are split until one wave of blocks fills the card. In decoding, that many blocks with a tile
// or two in flight each are what keeps memory busy.
Plan choose_plan(const Device& device, const Problem& p) {
  const int tiling = choose_tiling(device, p), rows = rows_of(tiling);
  const bool is_fp32 = tiling == kFp32Tiling;
  const int fitting =
      (device.shared_bytes + kReservedBytes) / (layout_of(p, tiling).bytes + kReservedBytes);
  const int room = device.multiprocessors *
                   std::min(fitting, is_fp32 ? 3 : kTilings[tiling].resident_at(device.level));
  const int64_t seen = p.window ? std::min<int64_t>(p.keys, int64_t{p.window} + rows) : p.keys;
  const int64_t steps =
      std::max<int64_t>(ceil_div(seen, is_fp32 ? kFp32Keys : kTilings[tiling].keys()), 1);
  const int most = std::clamp<int64_t>(room / (row_blocks(p, rows) * p.kv_heads), 1, kMaxSplits);
  if (p.is_paged() && merges_itself(tiling))
    return {tiling, int(std::clamp<int64_t>(steps / least_split_steps(rows), 1, most))};
  return {tiling, splits_for(steps, rows, most)};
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
