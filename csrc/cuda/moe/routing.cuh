// Sorts slots by expert and cuts them into groups, without telling the host how many there are.
#pragma once

#include "cuda/linear/routes.cuh"
#include "cuda/scratch.h"

namespace tq::cuda {

// Whether so few slots share an expert that sorting would cost more than it saves.
constexpr bool is_unsorted(int64_t tokens, int64_t slots, int experts) {
  return tokens == 1 || 8 * slots <= experts;
}

// Adds positions, and groups of at most `capacity`.
Routes sorted(const Queue& queue, Scratch& scratch, Routes routes, int capacity);

}  // namespace tq::cuda
