// The operations on packed weights, on plain device pointers. All are queued, and none waits.
#pragma once

#include <optional>

#include "common/dtype.h"
#include "common/gating.h"
#include "common/indices.h"
#include "cuda/linear/plan.h"
#include "cuda/scratch.h"

namespace tq::cuda {

inline constexpr int64_t kMaxTokens = int64_t{1} << 30;
inline constexpr int kMaxProjections = 3;

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed);
void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data);

// out: (count, columns), the rows that `ids` names or, without it, the first of the stack.
void decode_rows(const Queue& queue, const Weight& weight, const Indices& ids, int64_t count,
                 DType dtype, void* out);

struct Projection {
  Weight weight;
  const void* bias;  // or null
};

// x / rms(x) * (offset + weight), or x itself if there is no weight.
struct InputNorm {
  const void* weight = nullptr;
  float eps = 0, offset = 0;
};

// data + scale * a result. With no data, the scale is 1.
struct Residual {
  const void* data = nullptr;
  float scale = 1;
};

// y = residual(gating(norm(x) weight^T + bias)), with the weights' results side by side. All are
// contiguous, and all floats but the weights' scales have `dtype`.
struct FusedLinear {
  Projection projections[kMaxProjections];
  int count = 1;
  const void* x;  // (tokens, columns())
  InputNorm norm;
  std::optional<Gating> gating;  // of two weights of one size, or of the halves of one
  Residual residual;
  void* y;  // (tokens, y_columns())
  int tokens;
  DType dtype;
  bool int8;  // an FP32 x, and then the weights, may be rounded to 11 bits

  int columns() const { return projections[0].weight.shape.columns; }
  int rows() const {
    int total = 0;
    for (int i = 0; i < count; ++i) total += projections[i].weight.shape.rows;
    return total;
  }
  int y_columns() const { return gating ? rows() / 2 : rows(); }
};

void fused_linear(const Queue& queue, Scratch& scratch, const FusedLinear& op);

}  // namespace tq::cuda
