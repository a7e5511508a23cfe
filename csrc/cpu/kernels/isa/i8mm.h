// NEON with the int8 matrix extension. Prefill uses smmla, which does twice the work of sdot.
#pragma once

#include "cpu/kernels/isa/arm.h"

namespace tq::i8mm {

// Four weight vectors by two pairs of tokens.
inline constexpr int kInt8TileTokens = 4;

// Cancelling an offset in a 2 x 2 sum would cost more than removing it from the codes.
template <Scheme S>
struct Dot : SignedDot<S, true> {};

// See int8_matrices.h. An operand is two rows, or two tokens, of eight int8 each. A square of sums
// is (token 0, row 0), (token 0, row 1), (token 1, row 0), (token 1, row 1).
struct Int8Matrices {
  static TQ_INLINE U32 halves(U32 a, U32 b, int half) {
    const auto x = uint64x2_t(a), y = uint64x2_t(b);
    return U32(half ? vzip2q_u64(x, y) : vzip1q_u64(x, y));
  }

  // From two steps of four rows, to rows 0 and 1 and rows 2 and 3.
  static TQ_INLINE void pair_rows(U32& first, U32& second) {
    const U32 upper = vzip1q_u32(first, second);
    second = vzip2q_u32(first, second);
    first = upper;
  }

  // The operand of two tokens' activations 8 * index and on. One load serves two of them.
  static TQ_INLINE U32 pair_tokens(const int8_t* first, const int8_t* second, int index) {
    const int at = index / 2 * 16;
    return halves(load<U32>(first + at), load<U32>(second + at), index % 2);
  }

  static TQ_INLINE I32 add(I32 square, U32 tokens, U32 rows) {
    asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(square) : "w"(tokens), "w"(rows));
    return square;
  }

  // A number for each of four rows, as a square for one half of them.
  static TQ_INLINE I32 for_rows(I32 v, int half) { return I32(halves(U32(v), U32(v), half)); }

  // One token's sums, from the squares of rows 0 and 1 and of rows 2 and 3.
  static TQ_INLINE I32 of_token(I32 upper, I32 lower, int token) {
    return I32(halves(U32(upper), U32(lower), token));
  }
};

}  // namespace tq::i8mm
