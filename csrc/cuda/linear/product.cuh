// A product on the tiled kernels. As a rule it is one launch; if its sums cannot be finished by the
// block that has them, they go through memory to a second kernel.
#pragma once

#include "cuda/linear/operand.cuh"
#include "cuda/linear/plan.h"

namespace tq::cuda {

struct TiledProduct {
  // If gated: gate and up, or with no second, the halves of the first.
  Part first;
  std::optional<Part> second;
  int columns;  // of the weights
  Results results;
  bool is_backward = false;

  // For `groups` groups of `positions` each.
  MatmulPlan plan(const Device& device, const OperandKind& kind, int positions,
                  int groups = 1) const;
  // Of scratch memory for one position, without a split of K.
  int64_t scratch_bytes() const;
};

// The most positions in a group.
inline int group_capacity(const MatmulPlan& plan) {
  return kTilings[plan.tiling].tokens / kTilings[plan.tiling].terms();
}

// Leaves the results of a slot with no expert as they are.
void multiply(const Queue& queue, Scratch& scratch, TiledProduct product, const Operand& x,
              const Routes& routes, const MatmulPlan& plan);

// Calls f(first, count) over tokens that each need `bytes` of scratch, as many at a time as fit.
template <class F>
void for_each_window(Scratch& scratch, int64_t tokens, int64_t bytes, F f) {
  const int64_t most = std::max<int64_t>(scratch.budget() / std::max<int64_t>(bytes, 16), 1);
  const int64_t size = ceil_div(tokens, std::max<int64_t>(ceil_div(tokens, most), 1));
  for (int64_t first = 0; first < tokens; first += size) {
    f(first, int(std::min(size, tokens - first)));
    scratch.release();
  }
}

}  // namespace tq::cuda
