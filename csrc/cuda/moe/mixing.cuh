// The last kernel of an MoE op, which also reports an id that names no expert.
#pragma once

#include "cuda/linear/routes.cuh"
#include "cuda/moe/ops.h"

namespace tq::cuda {

// Writes y of `tokens` tokens from `first` on. outputs: (their slots, hidden), of `dtype`.
void mix(const Queue& queue, const MoeFfn& op, int64_t first, int tokens, const Routes& routes,
         const void* outputs, DType dtype);

// Zeroes the rows of y, (slots, columns), that have no expert.
void clear_unrouted(const Queue& queue, const Routes& routes, void* y, int columns, DType dtype);

}  // namespace tq::cuda
