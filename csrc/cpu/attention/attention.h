// Attention for a batch of sequences, each with its own lengths, over a dense or a paged cache.
#pragma once

#include <span>

#include "cpu/attention/kernel_table.h"
#include "cpu/threads.h"

namespace tq::cpu::attention {

// The steps from head to head, and from query to query.
struct Strides {
  int64_t head;
  int64_t query;
};

struct Sequence {
  int64_t queries;
  int64_t keys;
  int64_t first_position;  // of its first query among its keys; it may be negative
  const int64_t* pages;
  const uint8_t* query;
  const uint8_t* mask;  // or null
  int64_t first_output;
};

struct Problem {
  std::span<const Sequence> sequences;
  int64_t query_heads;
  int64_t kv_heads;
  DType dtype;
  Strides query_strides;   // in bytes
  Strides mask_strides;    // in bytes
  Strides output_strides;  // in rows
  Cache keys;              // of the first head; `pages` is each sequence's own
  Cache values;
  int64_t key_head_stride;
  int64_t value_head_stride;
  Logits logits;
  bool causal;
  int64_t window;              // 0 for none
  const float* sinks;          // (query_heads,) or null
  uint8_t* output;             // (rows, values.dim)
  float* logsumexp;            // (rows,)
  const float* logit_offsets;  // (rows,) or null
};

// The keys that any of a sequence's queries sees. No others are read, nor their pages' numbers.
KeyRange visible_keys(const Sequence& sequence, bool causal, int64_t window);

void attend(const KernelTable& kernels, const Threads& threads, const Problem& problem);

}  // namespace tq::cpu::attention
