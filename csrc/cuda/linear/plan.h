// Chooses the kernel for a matmul, and how many ways to split K.
#pragma once

#include <optional>

#include "cuda/linear/tilings.h"

namespace tq::cuda {

inline constexpr int kMaxSplits = 8;
static_assert(kMaxSplits <= kMaxClusterSize);

struct MatmulPlan {
  int tiling;  // index into kTilings
  int splits;
};

// Whether the device can run the plan on this weight.
bool is_possible(const MatmulPlan& plan, const Device& device, const WeightShape& shape);

// Depends on nothing but its arguments, so a call gives the same bits every time. Each of
// `groups` has so many tokens, and a matrix of its own.
MatmulPlan choose_plan(const Device& device, const WeightShape& shape, int tokens, int groups = 1);

// The same. Choosing takes microseconds, and a model asks for the same few plans again and again.
MatmulPlan remembered_plan(const Device& device, const WeightShape& shape, int tokens,
                           int groups = 1);

// The plan that this thread's matmuls must use in place of the planner's, for tests and tuning.
std::optional<MatmulPlan>& forced_plan();

}  // namespace tq::cuda
