// Attention and the operations around a KV cache, on plain device pointers. None waits.
#pragma once

#include "common/indices.h"
#include "cuda/device.h"
#include "cuda/scratch.h"
#include "formats/kv_formats.h"

namespace tq::cuda::attention {

// Keys or values: (pages, kv heads, page size, row), where a dense batch entry is a page. All
// strides here are in bytes.
struct Cache {
  const uint8_t* data;
  KvFormatId format;
  int dim;
  int64_t page_stride, head_stride, row_stride;

  constexpr uint8_t* row(int64_t page, int64_t head, int64_t position) const {
    return const_cast<uint8_t*>(data) + page * page_stride + head * head_stride +
           position * row_stride;
  }
};

// Over (batch, query heads, queries). A paged call's query has no batch; its mask's is the
// sequences.
struct Strides {
  int64_t batch, head, query;
};

struct Mask {
  const uint8_t* data = nullptr;  // null for none
  Strides strides;
  int64_t key_stride;
  bool is_boolean;
  DType dtype;  // unless boolean
};

// An entry that is out of range is an assertion, if a query would need it.
struct Paging {
  // Absent for a dense call. With no table, each sequence has one page, as in a dense call.
  Indices table, query_starts, key_lengths;
  int page_size;
  int64_t pages;
};

struct Problem {
  const uint8_t* query;
  Strides query_strides;
  DType dtype;  // of the query and the output
  int sequences, query_heads, kv_heads;
  int queries;  // of each sequence; if paged, of all
  int keys;     // of each sequence; if paged, the most that one can have
  Cache key, value;
  Paging paging;
  Mask mask;
  const void* sinks;  // (query_heads,) or null
  DType sink_dtype;
  float scale, softcap;
  bool causal, queries_are_last;
  int window;    // 0 for none
  void* output;  // (batch, query heads, queries, value.dim); if paged, (queries, query heads, ...)
  float* logsumexp;            // likewise
  const float* logit_offsets;  // likewise, or null; added to the products of queries and keys
  int output_rotation;         // the size of the Hadamard blocks; 1 for none
  int64_t scratch_budget;

  constexpr bool is_paged() const { return bool(paging.query_starts); }
  constexpr int group() const { return query_heads / kv_heads; }
  constexpr int64_t output_rows() const {
    return int64_t{is_paged() ? 1 : sequences} * query_heads * queries;
  }
};

// It may have up to 2^30 output rows.
void attend(const Queue& queue, Scratch& scratch, const Problem& problem);

// All are contiguous, and shaped as what they belong to.
struct Gradients {
  const void* of_output;
  const float* of_logsumexp;
  void *query, *key, *value;  // results; the last two are both null if unwanted
  float* deltas;              // also a result: of each row, output . of_output - of_logsumexp
};

// For a dense problem of one 16-bit type with a boolean mask or none, whose output and logsumexp
// are those that `attend` gave.
bool has_backward(const Device& device, const Problem& problem);
void attend_backward(const Queue& queue, const Problem& problem, const Gradients& gradients);

inline constexpr int kMaxAxes = 6;

// (..., row), with any strides but the last.
struct StridedRows {
  uint8_t* data;
  KvFormatId format;
  int dim;
  int axes = 0;
  int64_t sizes[kMaxAxes], strides[kMaxAxes];

  // Adds a dimension after those so far. Throws if there are too many that cannot be merged.
  void add_axis(int64_t size, int64_t stride);
  int64_t count() const;

  constexpr uint8_t* row(uint64_t index) const {
    int64_t offset = 0;
    for (int i = axes - 1; i > 0; --i) {
      offset += index % sizes[i] * strides[i];
      index /= sizes[i];
    }
    return data + offset + (axes ? index * strides[0] : 0);
  }
};

// `source` holds floats.
void write_rows(const Queue& queue, const StridedRows& source, const StridedRows& destination);

// source: (tokens, heads, dim). A slot that is neither in the pool nor -1 is an assertion.
void write_slots(const Queue& queue, const StridedRows& source, int heads, const Indices& slots,
                 const Cache& pool, int page_size, int64_t pages);

// out: (rows, dim)
void read_rows(const Queue& queue, const StridedRows& source, DType dtype, void* out);

// `source` holds floats, and `out` has their type. It may be `source`, if that is contiguous.
void hadamard(const Queue& queue, const StridedRows& source, int block, void* out);

}  // namespace tq::cuda::attention
