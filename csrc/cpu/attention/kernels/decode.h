// Attention for a few rows, which is bound by reading the cache. The numbers of a row lie across
// the lanes, and keys and values are unpacked into registers. Each tile prefetches the next.
#pragma once

#include "cpu/attention/kernels/format_kernels.h"
#include "cpu/attention/kernels/softmax.h"
#include "cpu/attention/kernels/tile.h"

namespace tq::TQ_ISA::attention {

inline constexpr int kDecodeRows = kLanes;

// Walks the keys or the values of a job, a tile at a time.
class TileReader {
 public:
  TileReader(const Cache& cache, KeyRange range)
      : cache_(cache), range_(range), blocks_(cache.dim / kKvBlock) {}

  void move_to(int64_t first) {
    find_rows(cache_, range_, first, 2 * kDecodeKeys, rows_);
    count_ = min<int64_t>(range_.end - first, kDecodeKeys);
  }

  void zero_row(int index) { rows_[index] = kZeroRow; }

  // Calls visit(kernels, tile, first column) for the whole blocks, and then for the rest of the
  // rows as one block of floats.
  template <class Visit>
  TQ_INLINE void for_each_part(Visit visit) const {
    const FormatKernels& kernels = kernels_of(cache_.format->id);
    visit(kernels, StoredTile{rows_, rows_ + kDecodeKeys, count_, blocks_}, 0);
    const int column = blocks_ * kKvBlock, offset = blocks_ * cache_.format->block_bytes;
    if (column == cache_.dim) return;
    alignas(64) float rest[kDecodeKeys][kKvBlock];
    const uint8_t* rows[kDecodeKeys];
    for (int i = 0; i < count_; ++i) {
      kernels.read_row(rows_[i] + offset, cache_.dim - column, rest[i]);
      rows[i] = reinterpret_cast<const uint8_t*>(rest[i]);
    }
    visit(kernels_of(KvFormatId::f32), StoredTile{rows, rows, count_, 1}, column);
  }

 private:
  const Cache& cache_;
  const KeyRange range_;
  const int blocks_;
  int count_ = 0;
  const uint8_t* rows_[2 * kDecodeKeys];
};

// Turns a row of floats into int16 in place, and gives what 1 then stands for. That is a power of
// two, so a BF16 number is kept exactly unless it is under 1/128 of the largest.
inline float to_shorts(float* row, int dim) {
  F32 largest{};
  for (int i = 0; i < dim; i += kLanes)
    largest = F32(max(I32(largest), I32(magnitude(load<F32>(row + i)))));
  const auto by_bits = [](F32 a, F32 b) TQ_INLINE_LAMBDA { return F32(max(I32(a), I32(b))); };
  const int exponent =
      max(I32(fold(largest, by_bits))[0] >> 23, 15);  // biased; 255 for a NaN or an infinity
  const float factor = __builtin_bit_cast(float, (127 + 14 + 127 - exponent) << 23);
  for (int i = 0; i < dim; i += kLanes) {
    const F32 scaled = exponent < 255 ? load<F32>(row + i) * factor : F32{};
    store(row + i / 2, low_shorts(U32(round_to_int(scaled)) & 0xffff));
  }
  return exponent < 255 ? 1 / factor : __builtin_nanf("");
}

class Decode {
 public:
  static int64_t workspace_bytes(int key_dim) {
    return kDecodeRows * round_up(key_dim, kKvBlock) * sizeof(float);
  }

  explicit Decode(const Job& job)
      : job_(job),
        scaling_(job.logits),
        queries_(reinterpret_cast<float*>(job.workspace)),
        query_stride_(round_up(job.keys.dim, kKvBlock)),
        keys_(job.keys, job.range),
        values_(job.values, job.range),
        has_shorts_(job.dtype == DType::bf16 && kernels_of(job.keys.format->id).score_shorts[0]) {}

  void run() {
    for (int r = 0; r < job_.rows; ++r) {
      read_floats(job_.dtype, job_.queries[r].data, job_.keys.dim, queries_ + r * query_stride_);
      units_[r] = has_shorts_ ? to_shorts(queries_ + r * query_stride_, job_.keys.dim) : 1;
      __builtin_memset(&partial_of(job_, r), 0, job_.partial_bytes);
      maxima_[r] = splat(-kInfinity);
      totals_[r] = F32{};
    }
    const KeyRange seen = seen_by(job_.queries, job_.rows);
    for (int64_t first = seen.first; first < seen.end; first += kDecodeKeys) add_tile(first);
    for (int r = 0; r < job_.rows; ++r)
      partial_of(job_, r) = {maxima_[r][0], fold_sum(totals_[r])[0]};
  }

 private:
  static constexpr int kVectors = kDecodeKeys / kLanes;

  void add_tile(int64_t first) {
    const Cover cover =
        find_bias(job_.logits, job_.queries, job_.rows, first, kDecodeKeys, bias_[0], kDecodeKeys);
    if (cover == Cover::hidden) return;
    keys_.move_to(first);
    values_.move_to(first);
    if (cover == Cover::biased && job_.rows == 1) {  // see `attend` in table.cpp
      for (int i = 0; i < kDecodeKeys; ++i) {
        if (bias_[0][i] == -kInfinity) values_.zero_row(i);
      }
    }
    for (int row = 0; row < job_.rows; row += kPassRows) {
      add_pass(row, min(job_.rows - row, kPassRows), cover == Cover::biased);
    }
  }

  void add_pass(int first_row, int rows, bool has_bias) {
    Products products[kPassRows];
    __builtin_memset(products, 0, rows * sizeof(Products));
    keys_.for_each_part([&](const FormatKernels& kernels, StoredTile tile, int column) {
      const float* queries = queries_ + first_row * query_stride_ + column;
      (has_shorts_ ? kernels.score_shorts : kernels.score)[rows - 1](tile, queries, query_stride_,
                                                                     products);
    });
    alignas(64) Weights weights[kPassRows];
    float decays[kPassRows];
    for (int r = 0; r < rows; ++r) {
      decays[r] = find_weights(first_row + r, products[r], has_bias, weights[r]);
    }
    values_.for_each_part([&](const FormatKernels& kernels, StoredTile tile, int column) {
      kernels.weigh[rows - 1](tile, weights, decays, sums_of(job_, first_row) + column,
                              job_.partial_bytes / sizeof(float));
    });
  }

  // Gives the factor by which the row's earlier weights shrink.
  TQ_INLINE float find_weights(int row, const Products& products, bool has_bias, Weights& weights) {
    F32 logits[kVectors], maximum = maxima_[row];
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      logits[v] =
          scaling_(lane_sums(products + v * kLanes) * units_[row] + job_.queries[row].offset);
      if (has_bias) logits[v] = biased(logits[v], load<F32>(bias_[row] + v * kLanes));
      maximum = max(logits[v], maximum);
    }
    maximum = fold_max(maximum);
    const F32 base = usable(maximum), decay = weight_of(maxima_[row], base);
    F32 total{};
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 weight = weight_of(logits[v], base);
      store(weights + v * kLanes, weight);
      total += weight;
    }
    maxima_[row] = maximum;
    totals_[row] = fma(totals_[row], decay, total);
    return decay[0];
  }

  const Job& job_;
  const Scaling scaling_;
  float* const queries_;
  const int query_stride_;
  TileReader keys_, values_;
  const bool has_shorts_;  // whether the queries are int16
  float units_[kDecodeRows];
  F32 maxima_[kDecodeRows];  // the same in every lane
  F32 totals_[kDecodeRows];  // spread over the lanes
  alignas(64) float bias_[kDecodeRows][kDecodeKeys];
};

}  // namespace tq::TQ_ISA::attention
