// What an instruction set offers to the attention and KV drivers: the boundary between this folder,
// which is compiled once, and its kernels/, which is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "formats/kv_formats.h"

namespace tq::cpu::attention {

inline constexpr int kMaxJobRows = 256;

// The keys or the values of one head of one sequence. Position p is row p % page_size of page
// pages[p / page_size]; a dense cache is a single page. Strides count bytes.
struct Cache {
  const uint8_t* data;
  const KvFormat* format;
  int dim;
  int64_t page_stride;
  int64_t row_stride;
  int64_t page_size;
  const int64_t* pages;
};

struct KeyRange {
  int64_t first;
  int64_t end;
};

// One query of one head.
struct Query {
  const uint8_t* data;
  const uint8_t* mask;  // its row of the mask, or null
  KeyRange visible;     // as causality and the window allow, within the job's keys
  float offset;         // added to its product with each key
};

struct Logits {
  float scale;
  float softcap;  // 0 for none
  bool mask_is_boolean;
  DType mask_dtype;     // unless boolean
  int64_t mask_stride;  // in bytes, from key to key
};

// What a query has gathered from some of its keys, with weights w = exp(logit - maximum).
struct alignas(64) Partial {
  float maximum;
  float total;  // of w
};
// Each is followed by the sum of w * value: `dim` floats, and zeros up to a whole block.

// Some queries that share a KV head, and a range of its keys.
struct Job {
  const Query* queries;
  int rows;
  DType dtype;
  Cache keys;
  Cache values;
  KeyRange range;
  Logits logits;
  uint8_t* workspace;
  uint8_t* partials;  // one for each row
  int64_t partial_bytes;
};

// The partials of one query, `stride` bytes apart, and where its output goes.
struct Merge {
  const uint8_t* partials;
  int64_t stride;
  int64_t count;
  float sink;  // -infinity for none
  int dim;
  DType dtype;
  void* output;
};

struct KernelTable {
  int decode_rows;  // the most that `decode` takes
  int panel_rows;   // `prefill` computes this many at once
  int64_t (*workspace_bytes)(int rows, int key_dim, int value_dim);
  void (*decode)(const Job&);
  void (*prefill)(const Job&);
  float (*merge)(const Merge&);  // gives the logsumexp

  // Writes `dim` floats, and zeros up to a whole block.
  void (*read_row)(KvFormatId, const uint8_t* row, int dim, float* out);
  // Casts `count` floats as torch does.
  void (*write_floats)(const float* x, int count, DType, void* out);
  // Stores `count` floats, which it may change. What lies beyond `limit` becomes NaN.
  void (*encode)(const KvFormat&, float* x, int count, float limit, uint8_t* out);
  // In place; x has room for a whole number of blocks of 32.
  void (*hadamard)(float* x, int dim, int block);
};

// That of the instruction set in use.
const KernelTable& active_kernels();

}  // namespace tq::cpu::attention
