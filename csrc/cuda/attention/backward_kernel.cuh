// Attention's backward pass on mma.sync, after FlashAttention-2, but with no atomic sums, so that
// it gives the same bits every time. One kernel runs twice: a block owns 64 rows and walks their
// keys, for the queries' gradient; and then owns 64 keys and walks their rows, for that of keys and
// values.
//
//   weight = exp(logit - logsumexp)      slope = weight * (of_output . value - delta) * cap'
//
// Each side has two tiles, (query, of_output) or (key, value). The owned one is the MMA's rows.
#pragma once

#include "cuda/attention/products.cuh"
#include "cuda/attention/tiles.cuh"

namespace tq::cuda::attention {

struct Backward {
  Arguments a;
  Gradients gradients;
};

struct RowNote : Row {
  float logsumexp, delta;
};

// Its rows are what a block owns, and its keys the others of one step.
constexpr Tiling backward_tiling(int dim) {
  return {Engine::mma, dim, 1, 4, 1, dim > 64 ? 32 : 64, 2};
}

// The owned tiles; two stages of the others; a note for each row, owned or in two stages; and the
// marks of scrub_values, which nothing reads.
struct BackwardLayout {
  Tiling t;

  constexpr int owned(int tile) const { return tile * t.rows() * t.row_bytes(); }
  constexpr int others(int stage, int tile) const {
    return owned(2) + (2 * stage + tile) * t.keys() * t.row_bytes();
  }
  constexpr int notes(int stage) const { return others(2, 0) + stage * t.keys() * sizeof(RowNote); }
  constexpr int marks() const { return notes(2); }
  constexpr int bytes() const { return marks() + 2 * t.keys(); }
};

// The sums of both gradients must fit a warp's registers, so a block takes some of their columns.
inline constexpr int kBackwardColumns = 128;

template <DType T, int Dim, bool OwnsKeys>
class BackwardPass {
  static constexpr Tiling kShape = backward_tiling(Dim);
  static constexpr int kOwned = kShape.rows(), kOthers = kShape.keys(),
                       kRowBytes = kShape.row_bytes();
  static constexpr int kColumns = OwnsKeys ? std::min(Dim, kBackwardColumns) : Dim;
  static_assert(2 * kOthers >= kOwned, "the notes' room");
  using Tile = float[1][kOthers / 8][4];
  using Sums = float[1][kColumns / 8][4];

 public:
  __device__ explicit BackwardPass(const Backward& b) : a_(b.a), g_(b.gradients) {}

  __device__ void own_rows() const {
    const Work work(a_, kOwned, kOthers, false);
    if (work.first_key < work.end_key)
      copy_rows<kOwned>(work, layout().owned(0), layout().owned(1));
    copy_keys<kOthers>(work, work.first_key, layout().others(0, 0), layout().others(0, 1));
    note_with_deltas(work);
    Sums sums = {};
    for (int key = work.first_key, stage = 0; key < work.end_key; key += kOthers, stage ^= 1) {
      begin_step();
      copy_keys<kOthers>(work, key + kOthers, layout().others(1 - stage, 0),
                         layout().others(1 - stage, 1));
      const bool may_hide = hides<kOwned, kOthers>(notes(0), key);
      Tile weights = {}, slopes = {};
      differentiate(weights, slopes, stage, notes(0), key, may_hide);
      if (may_hide) {  // a row that does see such a key has a logsumexp of NaN
        ptx::sync_block();
        scrub_values<T, kShape>(shared_at(layout().others(stage, 0)),
                                shared_at<uint16_t>(layout().marks()));
        ptx::sync_block();
      }
      add(sums, slopes, layout().others(stage, 0));
    }
    store(g_.query, a_.key.dim, 0, sums, a_.scale, work.rows,
          [&](int row) { return work.output_row(a_, row); });
  }

  // The first keys come first, since most rows see them.
  __device__ void own_keys() const {
    const unsigned pairs = a_.sequences * a_.kv_heads, parts = Dim / kColumns;
    const int column = blockIdx.x % parts * kColumns, key = blockIdx.x / parts / pairs * kOwned;
    Work work(a_, blockIdx.x / parts % pairs);
    work.end_key = a_.keys;
    const auto first_row_from = [&](int64_t position) {
      return int(min(max(position - work.first_position, int64_t{0}), int64_t{a_.queries})) *
             a_.group_size;
    };
    const int first = a_.causal ? first_row_from(key) : 0;
    const int end =
        first_row_from(a_.window ? int64_t{key} + kOwned - 1 + a_.window : INT64_MAX / 2);
    // Gives this thread's note, which can wait in registers for the loads to arrive.
    const auto start_step = [&](int row, int stage) {
      work.first_row = row, work.rows = min(kOthers, end - row);
      copy_rows<kOthers>(work, layout().others(stage, 0), layout().others(stage, 1));
      return note_of(work, threadIdx.x, g_.deltas);
    };
    if (first < end) copy_keys<kOwned>(work, key, layout().owned(0), layout().owned(1));
    RowNote note = start_step(first, 0);
    Sums key_sums = {}, value_sums = {};
    for (int row = first, stage = 0; row < end; row += kOthers, stage ^= 1) {
      if (threadIdx.x < kOthers) notes(stage)[threadIdx.x] = note;
      begin_step();
      note = start_step(row + kOthers, 1 - stage);
      Tile weights = {}, slopes = {};
      differentiate(weights, slopes, stage, notes(stage), key,
                    hides<kOthers, kOwned>(notes(stage), key));
      add(value_sums, weights, layout().others(stage, 1) + 2 * column);
      add(key_sums, slopes, layout().others(stage, 0) + 2 * column);
    }
    const auto index = [&](int i) {
      return (int64_t{work.sequence} * a_.kv_heads + work.kv_head) * a_.keys + key + i;
    };
    store(g_.key, a_.key.dim, column, key_sums, a_.scale, a_.keys - key, index);
    store(g_.value, a_.value.dim, column, value_sums, 1, a_.keys - key, index);
  }

 private:
  __device__ static constexpr BackwardLayout layout() { return {backward_tiling(Dim)}; }
  __device__ static RowNote* notes(int stage) { return shared_at<RowNote>(layout().notes(stage)); }
  __device__ static int lane_owned() {
    return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
  }
  __device__ static int lane_other() { return threadIdx.x % 4 * 2; }

  __device__ static void begin_step() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::sync_block();  // this stage is whole, and the other is no longer read
  }

  // Rows from `present` on are zeros. With none, nothing is copied.
  template <int Count, class Source>
  __device__ static void copy(int tile, int dim, int present, Source source) {
    if (present <= 0) return;
#pragma unroll
    for (int done = 0; done < Count; done += kShape.threads() / kRowThreads) {
      const int row = done + threadIdx.x / kRowThreads;
      const uint8_t* first = source(min(row, present - 1));
#pragma unroll
      for (int slab = 0; slab < 2 * Dim; slab += kRowThreads * kChunkBytes) {
        const int byte = slab + threadIdx.x % kRowThreads * kChunkBytes;
        ptx::copy_async(shared_at(tile + row * kRowBytes + byte), first + byte,
                        row < present && byte < 2 * dim);
      }
    }
  }

  __device__ const uint8_t* output_row(const void* all, const Work& work, int row) const {
    return static_cast<const uint8_t*>(all) + work.output_row(a_, row) * 2 * a_.value.dim;
  }

  template <int Count>
  __device__ void copy_rows(const Work& work, int queries, int gradients) const {
    copy<Count>(queries, a_.key.dim, work.rows,
                [&](int row) { return a_.query + work.offset(a_, a_.query_strides, row); });
    copy<Count>(gradients, a_.value.dim, work.rows,
                [&](int row) { return output_row(g_.of_output, work, row); });
  }

  template <int Count>
  __device__ void copy_keys(const Work& work, int first, int keys, int values) const {
    const auto from = [&](int tile, const Cache& cache) {
      copy<Count>(tile, cache.dim, work.end_key - first,
                  [&](int i) { return cache.row(work.sequence, work.kv_head, first + i); });
    };
    from(keys, a_.key), from(values, a_.value);
  }

  // A row past the last sees no key.
  __device__ RowNote note_of(const Work& work, int row, const float* deltas) const {
    if (row >= work.rows) return {};
    const int64_t index = work.output_row(a_, row);
    return {work.seen_by(a_, row), a_.logsumexp[index], deltas ? deltas[index] : 0};
  }

  // Two threads for each row.
  __device__ void note_with_deltas(const Work& work) const {
    const int row = threadIdx.x / 2;
    const uint8_t *output = output_row(a_.output, work, row),
                  *gradient = output_row(g_.of_output, work, row);
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x % 2 * 8; column < a_.value.dim; column += 16) {
      const Eight x = load_eight<T>(output, column), y = load_eight<T>(gradient, column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(x.at[i], y.at[i], sum);
    }
    RowNote note = note_of(work, row, nullptr);
    sum = lane_sum<2>(sum);
    if (threadIdx.x % 2) return;
    if (row < work.rows) {
      const int64_t index = work.output_row(a_, row);
      g_.deltas[index] = note.delta = sum - g_.of_logsumexp[index];
    }
    notes(0)[row] = note;
  }

  // Whether any of these rows may not see one of these keys.
  template <int Rows, int Keys>
  __device__ bool hides(const RowNote* rows, int key) const {
    return a_.mask.data || key < rows[Rows - 1].first_key ||
           key + Keys > min(rows[0].end_key, rows[Rows - 1].end_key);
  }

  // f(weight, slope, the row's note, the key counted from the step's first)
  template <class F>
  __device__ static void for_each(Tile& weights, Tile& slopes, const RowNote* rows, F f) {
#pragma unroll
    for (int i = 0; i < kOthers / 2; ++i) {
      const int owned = lane_owned() + i / 2 % 2 * 8, other = lane_other() + i / 4 * 8 + i % 2;
      f(weights[0][i / 4][i % 4], slopes[0][i / 4][i % 4], rows[OwnsKeys ? other : owned],
        OwnsKeys ? owned : other);
    }
  }

  __device__ void differentiate(Tile& weights, Tile& slopes, int stage, const RowNote* rows,
                                int first_key, bool may_hide) const {
    const int mine = threadIdx.x / kWarpSize * 16 * kRowBytes;
    multiply_rows<T, kRowBytes>(weights, shared_at(layout().owned(0) + mine),
                                shared_at(layout().others(stage, 0)));
    multiply_rows<T, kRowBytes>(slopes, shared_at(layout().owned(1) + mine),
                                shared_at(layout().others(stage, 1)));
    const auto weigh = [&](bool is_capped) {
      for_each(weights, slopes, rows, [&](float& weight, float& slope, const RowNote& row, int) {
        const float scaled = weight * a_.logit_scale,
                    squashed = is_capped ? ptx::fast_tanh(scaled) : 0;
        weight =
            ptx::fast_exp2(((is_capped ? a_.softcap * squashed : scaled) - row.logsumexp) * kLog2E);
        slope = weight * (slope - row.delta) * (1 - squashed * squashed);
      });
    };
    a_.softcap != 0 ? weigh(true) : weigh(false);
    if (!may_hide) return;
    for_each(weights, slopes, rows, [&](float& weight, float& slope, const RowNote& row, int key) {
      key += first_key;
      bool is_seen = key >= row.first_key && key < row.end_key;
      if (is_seen && a_.mask.data)
        is_seen = a_.mask.data[row.mask_offset + key * a_.mask.key_stride];
      if (!is_seen) weight = slope = 0;
    });
  }

  __device__ static void add(Sums& sums, const Tile& factors, int tile) {
    uint32_t narrowed[1][kOthers / 16][4];
    narrow<T>(narrowed, factors);
    add_weighted_rows<T, kRowBytes>(sums, narrowed, shared_at(tile));
  }

  // index(i) is the row in `matrix` of what is owned, for i below `count`.
  template <class Index>
  __device__ static void store(void* matrix, int dim, int first_column, const Sums& sums,
                               float factor, int count, Index index) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_owned() + 8 * half >= count) return;
      uint16_t* row = static_cast<uint16_t*>(matrix) + index(lane_owned() + 8 * half) * dim;
#pragma unroll
      for (int tile = 0; tile < kColumns / 8; ++tile) {
        const int column = first_column + 8 * tile + lane_other();
        const float* two = sums[0][tile] + 2 * half;
        if (column < dim)
          *reinterpret_cast<uint32_t*>(row + column) =
              ptx::round_pair<T>(two[0] * factor, two[1] * factor);
      }
    }
  }

  const Arguments& a_;
  const Gradients& g_;
};

template <DType T, int Dim, bool OwnsKeys>
__global__ void __launch_bounds__(backward_tiling(Dim).threads(), backward_tiling(Dim).resident)
    backward_kernel(const __grid_constant__ Backward b) {
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  follow_earlier_kernels();
  const BackwardPass<T, Dim, OwnsKeys> pass(b);
  if constexpr (OwnsKeys) pass.own_keys();
  if constexpr (!OwnsKeys) pass.own_rows();
}

}  // namespace tq::cuda::attention
