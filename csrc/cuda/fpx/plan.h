// Chooses the kernel for a matmul, and how many ways to split K.
#pragma once

#include "cuda/fpx/tilings.h"

namespace tq::cuda::fpx {

inline constexpr int kMaxSplits = 8;
static_assert(kMaxSplits <= kMaxClusterSize);

struct Plan {
  int tiling;  // index into kTilings
  int splits;
};

// Whether the device can run the plan on this weight.
bool is_possible(const Plan& plan, const Device& device, const WeightShape& shape);

// Depends on nothing but its arguments, so a call gives the same bits every time.
Plan choose_plan(const Device& device, const WeightShape& shape, int tokens);

// The same. Choosing takes microseconds, and a model asks for the same few plans again and again.
Plan remembered_plan(const Device& device, const WeightShape& shape, int tokens);

}  // namespace tq::cuda::fpx
