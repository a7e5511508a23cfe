// Rows of activations, as the tiled kernels read them.
//
// The tensor cores take 16-bit operands. An FP32 row is scaled by a power of two to the top of
// FP16's range, and cut into two FP16 terms, the rounded value and what rounding lost. They go
// through the kernel as two tokens, and keep 22 bits. Where 11 will do, the first goes alone.
#pragma once

#include "cuda/linear/part.cuh"
#include "cuda/linear/routes.cuh"

namespace tq::cuda {

struct OperandKind {
  DType dtype;
  int terms = 1;
  bool is_scaled = false;

  // For rows of `dtype`; throws if the device cannot multiply them. See FusedLinear for `int8`.
  static OperandKind of(const Device& device, DType dtype, bool int8);

  // Of scratch memory for one row, at most.
  int64_t bytes(int columns) const { return terms * (int64_t{2} * columns + kAlignment) + 4; }
};

// (positions / sharing * terms, row_bytes)
struct Operand {
  OperandKind kind;
  uint8_t* data;
  int64_t row_bytes;
  int sharing = 1;
  float* factors = nullptr;  // (positions,), if scaled: what undoes it
};

struct Rows {
  const void* data;  // (slots / sharing, columns)
  DType dtype;
  int columns;
  int sharing = 1;
};

// Gives the rows themselves if the kernels can read them as they lie.
Operand operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                   const Routes& routes, const Rows& rows);

// For the backward product with `weight`; see BackwardFragments.
Operand backward_operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                            const Routes& routes, const Rows& rows, const Weight& weight);

}  // namespace tq::cuda
