// 8x8 FP32 matrices, spread over a simdgroup with two adjacent elements of a row in each lane.
//
//   row 0 | 0  0  1  1  8  8  9  9        Apple leaves this map unspecified. It is the one that
//   row 1 | 2  2  3  3 10 10 11 11        MLX and torch's own attention kernel rely on, and the
//   row 2 | 4  4  5  5 12 12 13 13        check on first use would fail on a GPU with another.
//   row 3 | 6  6  7  7 14 14 15 15
//   rows 4 to 7: the same, plus 16
//
// Knowing it, a lane unpacks quantized numbers straight into an operand. The order of a sum is
// free, so the lane takes them as they come, and the other operand is read in the matching order.
#pragma once

#include "elements.h"

TQ_INLINE uint row_of_lane(uint lane) { return (lane >> 2 & 4u) | (lane >> 1 & 3u); }

// The lane holds columns 2 * pair and 2 * pair + 1.
TQ_INLINE uint pair_of_lane(uint lane) { return (lane >> 2 & 2u) | (lane & 1u); }

TQ_INLINE simdgroup_float8x8 matrix_of(float2 own) {
  simdgroup_float8x8 result;
  result.thread_elements()[0] = own.x;
  result.thread_elements()[1] = own.y;
  return result;
}

// a * b + c
TQ_INLINE float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_float8x8 left = matrix_of(a), right = matrix_of(b), before = matrix_of(c), after;
  simdgroup_multiply_accumulate(after, left, right, before);
  return float2(after.thread_elements()[0], after.thread_elements()[1]);
}

// The lanes of one column differ in bits 1, 2 and 4.
TQ_INLINE float2 column_maxima(float2 own) {
  own = max(own, simd_shuffle_xor(own, ushort(2)));
  own = max(own, simd_shuffle_xor(own, ushort(4)));
  return max(own, simd_shuffle_xor(own, ushort(16)));
}

TQ_INLINE float2 column_sums(float2 own) {
  own += simd_shuffle_xor(own, ushort(2));
  own += simd_shuffle_xor(own, ushort(4));
  return own + simd_shuffle_xor(own, ushort(16));
}
