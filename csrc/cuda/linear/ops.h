// The operations on one packed weight, on plain device pointers. All are queued, and none waits.
#pragma once

#include "common/dtype.h"
#include "common/indices.h"
#include "cuda/linear/plan.h"
#include "cuda/scratch.h"

namespace tq::cuda {

inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed);
void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data);

// out: (count, columns), the rows that `ids` names or, without it, the first of the stack.
void decode_rows(const Queue& queue, const Weight& weight, const Indices& ids, int64_t count,
                 DType dtype, void* out);

// y = x weight^T + bias. All are contiguous, and x, bias and y have `dtype`.
struct Linear {
  Weight weight;
  const void* bias;  // or null
  const void* x;     // (tokens, columns)
  void* y;           // (tokens, rows), aligned to 8 bytes
  int tokens;
  DType dtype;
  bool int8;  // x may be rounded as coarsely as int8 blocks would
};

void linear(const Queue& queue, Scratch& scratch, const Linear& op);

}  // namespace tq::cuda
