// The FPx operations on plain device pointers. All are queued, and none waits or allocates.
#pragma once

#include <optional>

#include "common/dtype.h"
#include "cuda/fpx/plan.h"

namespace tq::cuda::fpx {

// Packed weights, and scratch memory, must be aligned to this.
inline constexpr int kAlignment = 16;
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed);
void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data);
void dequantize(const Queue& queue, const WeightShape& shape, const uint8_t* packed,
                const float* scales, DType dtype, void* weight);

// y = (x weight^T) * scales + bias. All are contiguous, and x, bias and y have `dtype`.
struct Linear {
  WeightShape shape;
  const uint8_t* packed;
  const float* scales;
  const void* bias;  // or null
  const void* x;     // (tokens, columns)
  void* y;           // (tokens, rows), aligned to 8 bytes
  int tokens;
  DType dtype;
};

// The plan that `linear` should run: `forced`, which tests and tuning give, or else the best.
// Throws if the device cannot do it.
Plan plan_linear(const Device& device, const Linear& op, std::optional<Plan> forced);
int64_t scratch_bytes(const Device& device, const Linear& op, const Plan& plan);
void linear(const Queue& queue, const Linear& op, const Plan& plan, uint8_t* scratch);

}  // namespace tq::cuda::fpx
