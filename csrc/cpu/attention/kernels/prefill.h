// Attention for many rows, which is bound by arithmetic.
//
// Each lane holds another query, and two vectors of them are a panel. Keys and values are then
// only ever broadcast, so they need no transposing, any head size fits, and the softmax needs no
// horizontal step. A tile of them is unpacked once, and serves all of the job's panels:
//
//   logits (keys, panel)  = keys (keys, dim)     * queries (dim, panel)
//   sums   (dim, panel)  += values (keys, dim)^T * weights (keys, panel)
#pragma once

#include "cpu/attention/kernels/format_kernels.h"
#include "cpu/attention/kernels/softmax.h"
#include "cpu/attention/kernels/tile.h"

namespace tq::TQ_ISA::attention {

inline constexpr int kPanel = kPanelVectors * kLanes;
inline constexpr int kPrefillKeys = 96;  // in a tile
static_assert(kPrefillKeys % kTileHeight == 0 && kPrefillKeys % kLanes == 0);

// Between unpacked rows: a constant, and an odd number of cache lines, so that they share no sets.
inline constexpr int kRowStride = kMaxHeadDim + 16;

using PanelRow = F32[kPanelVectors];

// out[m] = out[m] * decay + the sum over k of a[m * kAcross + k * kAlong] * b[k]. With no decay,
// out is only written.
template <int kAcross, int kAlong, int kHeight = kTileHeight>
void multiply(const float* a, int height, const PanelRow* b, int depth, const F32* decay,
              PanelRow* out) {
  for (; height >= kHeight; height -= kHeight, a += kHeight * kAcross, out += kHeight) {
    PanelRow sums[kHeight] = {};
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k) {
      TQ_UNROLL for (int m = 0; m < kHeight; ++m) {
        const F32 factor = splat(a[m * kAcross + k * int64_t{kAlong}]);
        TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[m][v] = fma(factor, b[k][v], sums[m][v]);
        }
      }
    }
    TQ_UNROLL for (int m = 0; m < kHeight; ++m) {
      TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        out[m][v] = decay ? fma(out[m][v], decay[v], sums[m][v]) : sums[m][v];
      }
    }
  }
  if constexpr (kHeight > 1) {
    constexpr int kLower = kHeight > 2 ? kHeight - 2 : 1;
    if (height) multiply<kAcross, kAlong, kLower>(a, height, b, depth, decay, out);
  }
}

class Prefill {
 public:
  static int64_t workspace_bytes(int rows, int key_dim, int value_dim) {
    return sizeof(Tile) + round_up(rows, kPanel) / kPanel * panel_bytes(key_dim, value_dim);
  }

  explicit Prefill(const Job& job)
      : job_(job), scaling_(job.logits), tile_(*reinterpret_cast<Tile*>(job.workspace)) {}

  void run() {
    Panel panels[cpu::attention::kMaxJobRows / kPanel];
    const int count = round_up(job_.rows, kPanel) / kPanel;
    for (int p = 0; p < count; ++p) panels[p] = start_panel(p);
    // Tiles count from the start of the job's keys, whichever queries it has.
    const KeyRange seen = seen_by(job_.queries, job_.rows);
    for (int64_t first = job_.range.first; first < seen.end; first += kPrefillKeys) {
      if (first + kPrefillKeys <= seen.first) continue;
      is_unpacked_ = false;
      for (int p = 0; p < count; ++p) add_tile(panels[p], first, seen);
    }
    for (int p = 0; p < count; ++p) finish_panel(panels[p]);
  }

 private:
  struct alignas(64) Tile {
    float keys[kPrefillKeys][kRowStride];
    float values[kPrefillKeys][kRowStride];
    float bias_by_query[kPanel][kPrefillKeys];
    PanelRow bias[kPrefillKeys];
    PanelRow weights[kPrefillKeys];
  };

  struct Panel {
    PanelRow maximum, total, offsets;
    int first_row, rows;
    KeyRange seen;
    PanelRow* queries;  // (key dim,)
    PanelRow* sums;     // (value dim,)
  };

  static int64_t panel_bytes(int key_dim, int value_dim) {
    return (round_up(key_dim, kKvBlock) + round_up(value_dim, kKvBlock)) * sizeof(PanelRow);
  }

  static TQ_INLINE float* floats(PanelRow* rows) { return reinterpret_cast<float*>(rows); }

  Panel start_panel(int index) {
    const int key_dim = round_up(job_.keys.dim, kKvBlock);
    Panel panel{.first_row = index * kPanel, .rows = min(job_.rows - index * kPanel, kPanel)};
    const Query* queries = job_.queries + panel.first_row;
    panel.seen = seen_by(queries, panel.rows);
    panel.queries = reinterpret_cast<PanelRow*>(
        job_.workspace + sizeof(Tile) + index * panel_bytes(job_.keys.dim, job_.values.dim));
    panel.sums = panel.queries + key_dim;
    for (F32& maximum : panel.maximum) maximum = splat(-kInfinity);
    for (int r = 0; r < kPanel; ++r) {
      const uint8_t* query = r < panel.rows ? queries[r].data : kZeroRow;
      read_floats(job_.dtype, query, job_.keys.dim, tile_.keys[r]);
      if (r < panel.rows) panel.offsets[r / kLanes][r % kLanes] = queries[r].offset;
    }
    transpose(tile_.keys[0], kRowStride, kPanel, key_dim, floats(panel.queries), kPanel);
    __builtin_memset(panel.sums, 0, round_up(job_.values.dim, kKvBlock) * sizeof(PanelRow));
    return panel;
  }

  // The part of the tile at `first` that lies in `range`.
  struct Span {
    int offset, count;
  };
  static Span overlap(int64_t first, KeyRange range) {
    const int64_t from = max(first, range.first), to = min(first + kPrefillKeys, range.end);
    return from < to ? Span{static_cast<int>(from - first), static_cast<int>(to - from)} : Span{};
  }

  void add_tile(Panel& panel, int64_t first, KeyRange seen_by_job) {
    const auto [offset, count] = overlap(first, panel.seen);
    if (count == 0) return;
    const Cover cover = find_bias(job_.logits, job_.queries + panel.first_row, panel.rows,
                                  first + offset, count, tile_.bias_by_query[0], kPrefillKeys);
    if (cover == Cover::hidden) return;
    if (cover == Cover::biased) transpose_bias(panel.rows, count);
    if (!is_unpacked_) {
      unpack(job_.keys, first, overlap(first, seen_by_job), tile_.keys);
      unpack(job_.values, first, overlap(first, seen_by_job), tile_.values);
      is_unpacked_ = true;
    }
    multiply<kRowStride, 1>(tile_.keys[offset], count, panel.queries, job_.keys.dim, nullptr,
                            tile_.weights);
    PanelRow decay;
    find_weights(panel, count, cover == Cover::biased, decay);
    multiply<1, kRowStride>(tile_.values[offset], job_.values.dim, tile_.weights, count, decay,
                            panel.sums);
  }

  void transpose_bias(int rows, int count) {
    __builtin_memset(tile_.bias_by_query + rows, 0, (kPanel - rows) * sizeof *tile_.bias_by_query);
    transpose(tile_.bias_by_query[0], kPrefillKeys, kPanel, count, floats(tile_.bias), kPanel);
  }

  void unpack(const Cache& cache, int64_t first, Span span, float (*out)[kRowStride]) const {
    const uint8_t* rows[kPrefillKeys];
    find_rows(cache, job_.range, first + span.offset, span.count, rows);
    const auto read_row = kernels_of(cache.format->id).read_row;
    for (int i = 0; i < span.count; ++i) read_row(rows[i], cache.dim, out[span.offset + i]);
  }

  // Turns the tile's products into weights, and gives the factor by which earlier ones shrink.
  void find_weights(Panel& panel, int count, bool has_bias, PanelRow& decay) {
    const Scaling scaling = scaling_;
    PanelRow* const weights = tile_.weights;
    PanelRow maximum, base, total = {};
    TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) maximum[v] = panel.maximum[v];
    for (int i = 0; i < count; ++i) {
      TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const F32 logit = scaling(weights[i][v] + panel.offsets[v]);
        weights[i][v] = has_bias ? biased(logit, tile_.bias[i][v]) : logit;
        maximum[v] = max(weights[i][v], maximum[v]);
      }
    }
    TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) base[v] = usable(maximum[v]);
    for (int i = 0; i < count; ++i) {
      TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        weights[i][v] = weight_of(weights[i][v], base[v]);
        total[v] += weights[i][v];
      }
    }
    TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      decay[v] = weight_of(panel.maximum[v], base[v]);
      panel.maximum[v] = maximum[v];
      panel.total[v] = fma(panel.total[v], decay[v], total[v]);
    }
  }

  void finish_panel(const Panel& panel) {
    const int dim = round_up(job_.values.dim, kKvBlock);
    transpose(floats(panel.sums), kPanel, dim, kPanel, tile_.values[0], kRowStride);
    for (int r = 0; r < panel.rows; ++r) {
      const int v = r / kLanes, lane = r % kLanes;
      partial_of(job_, panel.first_row + r) = {panel.maximum[v][lane], panel.total[v][lane]};
      __builtin_memcpy(sums_of(job_, panel.first_row + r), tile_.values[r], dim * sizeof(float));
    }
  }

  const Job& job_;
  const Scaling scaling_;
  Tile& tile_;
  bool is_unpacked_ = false;
};

}  // namespace tq::TQ_ISA::attention
