// What both kernels need to know of a tile of keys: where its rows lie, and which queries see them.
#pragma once

#include "cpu/attention/kernels/lanes.h"

namespace tq::TQ_ISA::attention {

// Zeros, in every format.
alignas(64) inline constexpr uint8_t kZeroRow[kMaxHeadDim * sizeof(float)] = {};

// The rows of keys [first, first + count), where those outside `range` are kZeroRow.
inline void find_rows(const Cache& cache, KeyRange range, int64_t first, int count,
                      const uint8_t** rows) {
  const int inside = max<int64_t>(min<int64_t>(range.end - first, count), 0);
  int64_t page = inside ? first / cache.page_size : 0, slot = first - page * cache.page_size;
  for (int i = 0; i < inside; ++page, slot = 0) {
    const uint8_t* row = cache.data + cache.pages[page] * cache.page_stride;
    const int run = min<int64_t>(cache.page_size - slot, inside - i);
    for (int j = 0; j < run; ++j) rows[i + j] = row + (slot + j) * cache.row_stride;
    i += run;
  }
  for (int i = inside; i < count; ++i) rows[i] = kZeroRow;
}

// From the first to the last key that any of the queries sees; empty if none does.
inline KeyRange seen_by(const Query* queries, int rows) {
  KeyRange seen{INT64_MAX, 0};
  for (int r = 0; r < rows; ++r) {
    const KeyRange own = queries[r].visible;
    if (own.first < own.end) seen = {min(seen.first, own.first), max(seen.end, own.end)};
  }
  return seen.end ? seen : KeyRange{0, 0};
}

TQ_INLINE Partial& partial_of(const Job& job, int row) {
  return *reinterpret_cast<Partial*>(job.partials + row * job.partial_bytes);
}

TQ_INLINE float* sums_of(const Job& job, int row) {
  return reinterpret_cast<float*>(&partial_of(job, row) + 1);
}

// `count` entries of a mask, as floats to add to logits.
TQ_INLINE F32 load_mask(const Logits& logits, const uint8_t* entries, int count) {
  const int size = logits.mask_is_boolean ? 1 : logits.mask_dtype == DType::f32 ? 4 : 2;
  uint8_t gathered[kVectorBytes];
  if (count < kLanes || logits.mask_stride != size) {
    store(gathered, U8{});
    for (int i = 0; i < min(count, kLanes); ++i) {
      for (int b = 0; b < size; ++b) gathered[i * size + b] = entries[i * logits.mask_stride + b];
    }
    entries = gathered;
  }
  if (size == 1) return widen(load<Bytes>(entries)) == 0 ? splat(-kInfinity) : F32{};
  if (size == 4) return load<F32>(entries);
  if (logits.mask_dtype == DType::f16) return load_floats<DType::f16>(entries, kLanes);
  return load_floats<DType::bf16>(entries, kLanes);
}

enum class Cover { hidden, clear, biased };

// How keys [first, first + count) stand to the queries. If the answer is `biased`, then
// bias (rows, stride) holds what to add to each logit, up to a whole vector.
inline Cover find_bias(const Logits logits, const Query* queries, int rows, int64_t first,
                       int count, float* bias, int stride) {
  bool is_clear = true;
  for (int r = 0; r < rows; ++r) {
    const Query& query = queries[r];
    is_clear &= !query.mask && query.visible.first <= first && query.visible.end >= first + count;
  }
  if (is_clear) return Cover::clear;

  I32 shown{}, changed{};
  for (int r = 0; r < rows; ++r) {
    const Query query = queries[r];
    const int from = max<int64_t>(min<int64_t>(query.visible.first - first, count), 0);
    const int to = max<int64_t>(min<int64_t>(query.visible.end - first, count), 0);
    for (int i = 0; i < count; i += kLanes) {
      F32 entries{};
      if (query.mask && i < to) {
        entries = load_mask(logits, query.mask + (first + i) * logits.mask_stride, to - i);
      }
      const I32 key = kLaneIndex + i;
      if (i < from || i + kLanes > to) entries = key >= from && key < to ? entries : -kInfinity;
      store(bias + r * stride + i, entries);
      shown |= entries != -kInfinity;
      changed |= (entries != 0) & (key < count);
    }
  }
  return !any(shown) ? Cover::hidden : any(changed) ? Cover::biased : Cover::clear;
}

}  // namespace tq::TQ_ISA::attention
