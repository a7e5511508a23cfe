// What the attention kernels share: a block's rows and keys, masks, and the end of the softmax.
#pragma once

#include <cfloat>

#include "cuda/arrival.cuh"
#include "cuda/attention/plan.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace tq::cuda::attention {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504f;

struct Arguments : Problem {
  RowFormat key_format, value_format;
  Layout layout;
  float logit_scale;  // scale, over the softcap if there is one
  int group_size;
  int first_kv_head;  // of all, where a launch takes some; `kv_heads` and the caches are of those
  int block_rows, row_blocks;
  bool has_spare_blocks;  // see find_sequence
  int splits;
  bool merges_itself;
  // (output rows, partial_slots(), partial_stride()), each a Softmax and then the weighted sums.
  float* partials;
  Arrivals arrivals;  // (split_blocks(), split_groups() + 1); see merge.cuh

  // All but the scratch memory.
  static Arguments of(const Problem& p, const Tiling& tiling, int splits) {
    const double scale = p.softcap != 0 ? double{p.scale} / p.softcap : p.scale;
    return {p,
            RowFormat::of(p.key.format, p.key.dim),
            RowFormat::of(p.value.format, p.value.dim),
            layout_of(p, tiling),
            float(std::clamp<double>(scale, -FLT_MAX, FLT_MAX)),
            p.group(),
            0,
            attention::block_rows(p, tiling),
            int(attention::row_blocks(p, tiling)),
            tiling.engine != Engine::decode,
            splits,
            tiling.merges_itself()};
  }

  constexpr unsigned split_blocks() const { return row_blocks * kv_heads; }
  constexpr int split_groups() const { return ceil_div(splits, kFanIn); }
  constexpr int partial_slots() const {
    return splits + (merges_itself && splits > kFanIn ? split_groups() : 0);
  }
  // Whether rows go through `partials` even where the keys are not split.
  constexpr bool rotates_itself() const { return merges_itself && output_rotation > 1; }
  constexpr int partial_stride() const { return 4 + round_up(value.dim, 4); }
  __device__ float* partial(int64_t row, int slot) const {
    return partials + (row * partial_slots() + slot) * partial_stride();
  }
};

// Of some keys of one row: the largest logit, and the sum of exp(logit - base()).
struct Softmax {
  float maximum = -kInfinity;
  float total = 0;

  __device__ float base() const { return maximum == -kInfinity ? 0 : maximum; }

  // The difference comes first, since a mask may be as low as FP32 goes.
  __device__ float weight(float logit) const { return ptx::fast_exp2((logit - base()) * kLog2E); }

  // Gives what the sums so far must be multiplied by.
  __device__ float raise_to(float logit) {
    const float before = maximum;
    maximum = fmaxf(maximum, logit);
    const float factor = weight(before);
    total *= factor;
    return factor;
  }

  // Adds other keys. Gives what this one's sums must be multiplied by, and what theirs.
  __device__ float2 absorb(const Softmax& other) {
    const float mine = raise_to(other.maximum), theirs = weight(other.maximum);
    total += other.total * theirs;
    return {mine, theirs};
  }

  // Adds the sink. Gives what turns the sums into the output, and writes the logsumexp if asked.
  __device__ float finish(const Problem& p, int head, float* logsumexp) {
    const float sink = p.sinks ? load_float(p.sinks, p.sink_dtype, head) : -kInfinity;
    const float factor = raise_to(sink);
    total += weight(sink);
    if (logsumexp) *logsumexp = base() + kLn2 * ptx::fast_log2(total);
    return total == 0 ? 0 : factor * ptx::fast_reciprocal(total);
  }

 private:
  static constexpr float kLn2 = 0.69314718f;
};

// What is added to a logit: minus infinity if the key is hidden.
__device__ inline float mask_bias(const Mask& mask, int64_t row_offset, int key) {
  const uint8_t* entry = mask.data + row_offset + key * mask.key_stride;
  if (mask.is_boolean) return *entry ? 0 : -kInfinity;
  return load_float(entry, mask.dtype, 0);
}

__device__ inline void check_sequence(const Problem& p, int n) {
  const int64_t start = p.paging.query_starts(n), end = p.paging.query_starts(n + 1),
                length = p.paging.key_lengths(n);
  TQ_DEVICE_ASSERT(start >= 0 && start <= end && end <= p.queries && (n > 0 || start == 0) &&
                       (n + 1 < p.sequences || end == p.queries) && length >= end - start &&
                       length <= p.keys,
                   "query_starts must rise from 0 to query's tokens, and key_lengths must fit "
                   "them, block_table and any key_mask");
}

__device__ inline int64_t checked_page(const Problem& p, int64_t page) {
  TQ_DEVICE_ASSERT(page >= 0 && page < p.paging.pages, "block_table must name blocks of the pool");
  return page;
}

// The page of a key, which becomes its place there.
__device__ inline int64_t find_page(const Problem& p, int sequence, int& key) {
  if (!p.paging.table) return sequence;
  const int64_t page = p.paging.table(sequence, unsigned(key) / p.paging.page_size);
  key = unsigned(key) % p.paging.page_size;
  return checked_page(p, page);
}

// One block's share: some rows of one sequence and KV head, and one split of the keys they see.
struct Work {
  int split, splits, kv_head, sequence;
  int first_query;      // of the sequence, among all of a paged call
  int first_row, rows;  // with no rows, the block has nothing to do
  int keys, first_position;
  int first_key, end_key;

  // Heads are neighbours. The last rows come first, since they see the most keys, and so do the
  // first splits, since a short sequence has no others.
  //
  // An assertion would make ptxas serialize wgmma, so that kernel's lengths are checked before it.
  __device__ Work(const Arguments& a, int block_rows, int step_keys, bool checks = true) {
    split = blockIdx.x / a.split_blocks();
    kv_head = blockIdx.x % a.kv_heads;
    const int block = a.row_blocks - 1 - blockIdx.x % a.split_blocks() / a.kv_heads;
    int queries = a.queries;
    if (a.is_paged()) {
      queries = find_sequence(a, block, block_rows, checks);
    } else {
      const int each = unsigned(a.row_blocks) / a.sequences;
      sequence = unsigned(block) / each;
      first_row = (block - sequence * each) * block_rows;
      first_query = 0;
      keys = a.keys;
    }
    rows = min(block_rows, queries * a.group_size - first_row);
    first_position = a.queries_are_last ? keys - queries : 0;
    if (rows <= 0) return;
    const int first = seen_by(a, 0).first_key, end = seen_by(a, rows - 1).end_key;
    const unsigned steps = ceil_div(max(end - first, 0), step_keys);
    splits = a.is_paged() && a.merges_itself ? splits_for(steps, block_rows, a.splits) : a.splits;
    if (split >= splits) rows = 0;
    const int each = steps / splits, longer = steps % splits;
    first_key = first + (each * split + min(split, longer)) * unsigned(step_keys);
    end_key = min(end, int(first_key + (each + (split < longer)) * unsigned(step_keys)));
  }

  // Of a pair of a sequence and a KV head in a dense call, with no rows or keys yet.
  __device__ Work(const Arguments& a, unsigned pair)
      : kv_head(pair % a.kv_heads),
        sequence(pair / a.kv_heads),
        first_query(0),
        keys(a.keys),
        first_position(a.queries_are_last ? a.keys - a.queries : 0) {}

  __device__ bool leaves_partials(const Arguments& a) const {
    return splits > 1 || a.rotates_itself();
  }

  // Rows past the last stand in for it.
  __device__ int query(const Arguments& a, int row) const {
    return unsigned(first_row + min(row, rows - 1)) / a.group_size;
  }
  __device__ int head(const Arguments& a, int row) const {
    return (a.first_kv_head + kv_head) * a.group_size +
           unsigned(first_row + min(row, rows - 1)) % a.group_size;
  }

  __device__ int64_t offset(const Arguments& a, const Strides& strides, int row) const {
    return sequence * strides.batch + head(a, row) * strides.head +
           (first_query + query(a, row)) * strides.query;
  }

  __device__ int64_t output_row(const Arguments& a, int row) const {
    if (a.is_paged()) return int64_t{first_query + query(a, row)} * a.query_heads + head(a, row);
    return (int64_t{sequence} * a.query_heads + head(a, row)) * a.queries + query(a, row);
  }

  __device__ float logit_offset(const Arguments& a, int row) const {
    return a.logit_offsets ? a.logit_offsets[output_row(a, row)] : 0;
  }

  __device__ Row seen_by(const Arguments& a, int row) const {
    const int end = first_position + query(a, row) + 1;
    return {offset(a, a.mask.strides, row), a.window ? max(end - a.window, 0) : 0,
            a.causal ? min(end, keys) : keys};
  }

  // The stored rows of a key and its value; null past this block's last.
  __device__ void locate(const Arguments& a, int key, const uint8_t*& key_row,
                         const uint8_t*& value_row) const {
    key_row = value_row = nullptr;
    if (key >= end_key) return;
    const int64_t page = find_page(a, sequence, key);
    key_row = a.key.row(page, kv_head, key), value_row = a.value.row(page, kv_head, key);
  }

 private:
  // Sequence n has the blocks from (its first row among all) / block_rows + n on. That is enough
  // for each, and needs no table. Where block_rows divides the group, the n is not needed.
  __device__ int find_sequence(const Arguments& a, int block, int block_rows, bool checks) {
    const auto first_block = [&](int n) {
      return int(a.paging.query_starts(n)) * a.group_size / block_rows +
             (a.has_spare_blocks ? n : 0);
    };
    sequence = 0;
    for (int end = a.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_block(middle) <= block ? sequence : end) = middle;
    }
    first_row = (block - first_block(sequence)) * block_rows;
    first_query = a.paging.query_starts(sequence);
    keys = a.paging.key_lengths(sequence);
    if (checks) check_sequence(a, sequence);
    if (checks && block < a.sequences) check_sequence(a, block);  // a search may pass over it
    return a.paging.query_starts(sequence + 1) - first_query;
  }
};

// Where one row's sums go, and what they are multiplied by on the way.
struct RowOutput {
  void* matrix;
  int64_t row;
  int columns;
  DType dtype;
  float factor;

  // One thread of those that share the row must be its `leader`.
  __device__ RowOutput(const Arguments& a, const Work& work, int block_row, Softmax softmax,
                       bool leader) {
    row = work.output_row(a, block_row);
    if (!work.leaves_partials(a)) {
      factor = softmax.finish(a, work.head(a, block_row), leader ? a.logsumexp + row : nullptr);
      matrix = a.output, columns = a.value.dim, dtype = a.dtype;
      return;
    }
    float* partial = a.partial(row, work.split);
    if (leader) *reinterpret_cast<float2*>(partial) = {softmax.maximum, softmax.total};
    matrix = partial + 4, row = 0, columns = a.partial_stride() - 4, dtype = DType::f32, factor = 1;
  }

  __device__ void store(int column, float2 sums) const {
    store_two(matrix, dtype, row, column, columns, {sums.x * factor, sums.y * factor});
  }

  // sums(i) at column + i * Step, for a query of type T. Unrolled, so it branches only once.
  template <DType T, int Count, int Step, class Sums>
  __device__ void store(int column, Sums sums) const {
    const int64_t first = row * columns + column;
    const auto for_each = [&](auto write) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (i * Step < columns - column) write(i * Step, sums(i));
      }
    };
    uint16_t* halves = static_cast<uint16_t*>(matrix) + first;
    if constexpr (T == DType::f32) {
      for_each([&](int i, float2 two) { store(column + i, two); });
    } else if (dtype == DType::f32) {
      for_each([&](int i, float2 two) {
        *reinterpret_cast<float2*>(static_cast<float*>(matrix) + first + i) = two;
      });
    } else if (columns % 2 == 0) {
      for_each([&](int i, float2 two) {
        *reinterpret_cast<uint32_t*>(halves + i) =
            ptx::round_pair<T>(two.x * factor, two.y * factor);
      });
    } else {
      for_each([&](int i, float2 two) {
        const uint32_t pair = ptx::round_pair<T>(two.x * factor, two.y * factor);
        halves[i] = pair;
        if (i + 1 < columns - column) halves[i + 1] = pair >> 16;
      });
    }
  }
};

}  // namespace tq::cuda::attention
