// The view of packed bytes that format files are written against.
//
// A format is a struct, derived from its description, of static members: kScheme, kFields (its
// canonical block, field by field), and functions from a Block to vectors with one row in each
// lane:
//
//   codes(b, step)          the codes of weights 4 * step to 4 * step + 3, a byte each
//   scale(b), minimum(b)    the floats of scheme.h
//   group_scales(b, quad)   signed bytes for groups 4 * quad to 4 * quad + 3
//   group_minimums(b, quad) the same for minimums, which are not negative
//   group_scale(four, i)    with float groups, the value of byte i of those
//
// A codebook's format has kLevels and octet(b, i) in place of `codes`; see codebook.h.
//
// It needs only those that its scheme uses. Optional `to_packed` and `to_canonical` move bits
// within a Block, where the canonical order would be slow to unpack. If its description has an
// encoder, the file also has quantize::encode<its id>.
#pragma once

#include "cpu/formats/common/scheme.h"
#include "cpu/kernel_table.h"
#include "cpu/kernels/vector.h"
#include TQ_ISA_HEADER

namespace tq::TQ_ISA {

using cpu::Fields;
using cpu::kPanelRows;

// In each byte: bits [from, from + width) moved to [to, to + width), and the others cleared.
TQ_INLINE U32 byte_field(U32 v, int from, int width, int to = 0) {
  const uint32_t mask = in_each_byte((1u << width) - 1);
  if (!__builtin_constant_p(from)) return (v >> from & mask) << to;
  if (kShiftsBytes && from + width == 8 && to == 0) return U32(U8(v) >> from);
  return (from >= to ? v >> (from - to) : v << (to - from)) & (mask << to);
}

// The lowest four fields of kWidth bits, moved to a byte each.
template <int kWidth>
TQ_INLINE U32 spread_to_bytes(U32 v) {
  constexpr uint32_t kTwo = (1u << 2 * kWidth) - 1;
  const U32 pairs = (v & kTwo) | (v << (16 - 2 * kWidth) & kTwo << 16);
  return (pairs | pairs << (8 - kWidth)) & in_each_byte((1u << kWidth) - 1);
}

// Some bits of each byte of the word at `offset`.
struct Piece {
  unsigned offset, first_bit, width;
};

// A step of GGML's 32 nibbles in 16 bytes: the low nibbles come first, then the high ones.
TQ_INLINE Piece nibble_piece(int offset, unsigned step) {
  return {offset + 4 * (step % 4), step / 4 * 4, 4};
}

// One block of kLanes rows of a panel. Offsets are those of the canonical block.
struct Block {
  const uint8_t* data;
  int first_row;

  TQ_INLINE const uint8_t* field(int offset, int width) const {
    return data + offset * kPanelRows + first_row * width;
  }
  // Element `index` of the array of 32-bit words at `offset`.
  TQ_INLINE U32 word(int offset, int index = 0) const {
    return load<U32>(field(offset + 4 * index, 4));
  }
  TQ_INLINE U32 u16(int offset) const { return widen(load<Shorts>(field(offset, 2))); }
  TQ_INLINE U32 u8(int offset) const { return widen(load<Bytes>(field(offset, 1))); }
  TQ_INLINE F32 half(int offset) const { return from_halves(load<Shorts>(field(offset, 2))); }

  // For `to_packed` and `to_canonical`, whose blocks are writable.
  TQ_INLINE void set_word(int offset, int index, U32 value) const {
    store(const_cast<uint8_t*>(field(offset + 4 * index, 4)), value);
  }

  TQ_INLINE U32 bits(Piece piece) const {
    return byte_field(word(piece.offset), piece.first_bit, piece.width);
  }
  TQ_INLINE U32 nibbles(int offset, unsigned step) const {
    return bits(nibble_piece(offset, step));
  }
};

// Gives a format's codes, to a kernel that takes each even step before the odd one that follows.
template <class F>
struct Steps {
  U32 octet;

  TQ_INLINE U32 codes(Block b, unsigned step) {
    if constexpr (requires { F::octet; }) {
      if (step % 2 == 0) octet = F::octet(b, step / 2);
      return look_up(F::kLevels.bytes, byte_field(octet, step % 2 * 4, 4));
    } else {
      return F::codes(b, step);
    }
  }
};

// For a format that takes longer to unpack than its codes take to store and load again. It has
// decode kernels for one token alone.
struct SlowToUnpack {
  static constexpr int kMostDecodeTokens = 1;
};

template <class F>
inline constexpr int kDecodeTokensOf = kDecodeTokens;
template <class F>
  requires(F::kMostDecodeTokens < kDecodeTokens)
inline constexpr int kDecodeTokensOf<F> = F::kMostDecodeTokens;

}  // namespace tq::TQ_ISA
