// The packed form of codes whose width does not divide a byte: 8 steps of b bits, in b words.
//
// Word i has the codes of step i in the low b bits of its bytes, so those steps cost one mask. The
// spare bits above, taken in order, form a stream in each byte position that holds the other steps.
// For 6 bits, in each byte position:
//
//   word   0        1        2        3        4        5
//          66000000 66111111 66222222 77333333 77444444 77555555    (digits name the step)
//
// A later step is the XOR of its words, each shifted into place and none masked. What that drags in
// is all low bits, which are known when packing, so the spare bits are stored with it XORed in.
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

template <int kBits>
struct DenseCodes {
  static constexpr int kSteps = 8, kSpareBits = 8 - kBits;
  Block block;
  unsigned offset;

  // A step's codes, in the low bits of a byte each. The bits above them are not cleared.
  TQ_INLINE U32 raw(int step) const {
    if (step < kBits) return block.word(offset, step);
    U32 codes{};
    for_each_piece(step, [&](int word, int from, int to, int) TQ_INLINE_LAMBDA {
      codes ^= block.word(offset, word) >> (from - to);
    });
    return codes;
  }

  TQ_INLINE U32 codes(int step) const { return byte_field(raw(step), 0, kBits); }

  // steps: (kSteps,), with nothing above the codes.
  TQ_INLINE void write(const U32* steps) const {
    U32 words[kBits];
    TQ_UNROLL for (int i = 0; i < kBits; ++i) block.set_word(offset, i, words[i] = steps[i]);
    TQ_UNROLL for (int step = kBits; step < kSteps; ++step) {
      const U32 stored = steps[step] ^ raw(step);
      for_each_piece(step, [&](int word, int to, int from, int width) TQ_INLINE_LAMBDA {
        words[word] |= byte_field(stored, from, width, to);
      });
    }
    TQ_UNROLL for (int i = 0; i < kBits; ++i) block.set_word(offset, i, words[i]);
  }

  // Calls move(word, bit in its bytes, bit in the code, width) for each piece of a later step.
  template <class Move>
  static TQ_INLINE void for_each_piece(int step, Move move) {
    const int begin = (step - kBits) * kBits, end = begin + kBits;
    TQ_UNROLL for (int word = 0; word < kBits; ++word) {
      const int base = word * kSpareBits;
      const int from = max(begin, base), to = min(end, base + kSpareBits);
      if (from < to) move(word, kBits + from - base, from - begin, to - from);
    }
  }
};

// For a GGML format F that splits each of kWeights codes between F::low_piece(step) and
// F::high_piece(step), in words that begin at kOffset. Packed, those words are dense, and come
// after the kScaleWords that followed them, so that a block is read from front to back.
template <class F, int kBits, int kOffset, int kWeights, int kScaleWords = 0>
struct SplitCodes {
  using Dense = DenseCodes<kBits>;
  static constexpr unsigned kSteps = kWeights / 4, kWords = kWeights * kBits / 32;

  static TQ_INLINE Dense set_of(Block b, unsigned step) {
    return {b, kOffset + 4 * (kScaleWords + step / Dense::kSteps * kBits)};
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return set_of(b, step).codes(step % Dense::kSteps);
  }

  static void to_packed(Block b) {
    U32 steps[kSteps];
    for (unsigned step = 0; step < kSteps; ++step) {
      const Piece low = F::low_piece(step);
      steps[step] = b.bits(low) | b.bits(F::high_piece(step)) << low.width;
    }
    for (int i = 0; i < kScaleWords; ++i) b.set_word(kOffset, i, b.word(kOffset, kWords + i));
    for (unsigned step = 0; step < kSteps; step += Dense::kSteps)
      set_of(b, step).write(steps + step);
  }

  static void to_canonical(Block b) {
    U32 words[kWords] = {};
    const auto put = [&](Piece piece, U32 bits) TQ_INLINE_LAMBDA {
      words[(piece.offset - kOffset) / 4] |= byte_field(bits, 0, piece.width) << piece.first_bit;
    };
    for (unsigned first = 0; first < kSteps; first += Dense::kSteps) {
      TQ_UNROLL for (unsigned i = 0; i < Dense::kSteps; ++i) {
        const U32 bits = set_of(b, first).raw(i);
        const Piece low = F::low_piece(first + i);
        put(low, bits);
        put(F::high_piece(first + i), bits >> low.width);
      }
    }
    for (int i = 0; i < kScaleWords; ++i) b.set_word(kOffset, kWords + i, b.word(kOffset, i));
    for (unsigned i = 0; i < kWords; ++i) b.set_word(kOffset, i, words[i]);
  }
};

}  // namespace tq::TQ_ISA
