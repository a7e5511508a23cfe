// Plain C++, for any CPU. This file also defines what an instruction set must provide to attention,
// beyond its file in cpu/kernels/isa/: the others have the same names with the same meanings.
#pragma once

#include "cpu/attention/kernels/shuffle.h"
#include "cpu/kernels/convert.h"

namespace tq::portable::attention {

// Prefill's register tile: vectors of queries, by keys or by columns of the values.
inline constexpr int kPanelVectors = 2;
inline constexpr int kTileHeight = 4;

// The 32 unsigned codes of a block, in any order that the functions below agree on.
struct Codes {
  U8 halves[2];
};

// From GGML's 16 bytes, whose low nibbles come first and then the high ones.
TQ_INLINE Codes nibbles(const uint8_t* source) {
  const U8 bytes = load<U8>(source);
  return {{bytes & 15, bytes >> 4}};
}

// Adds 16 to code i if bit i of the four bytes is set.
TQ_INLINE Codes with_fifth_bits(Codes codes, const uint8_t* source) {
  const U8 bit{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  TQ_UNROLL for (int i = 0; i < 2; ++i) {
    const uint32_t low = source[2 * i] * 0x01010101u, high = source[2 * i + 1] * 0x01010101u;
    codes.halves[i] |= U8((U8(U32{low, low, high, high}) & bit) != 0) & 16;
  }
  return codes;
}

TQ_INLINE Codes mapped(Codes codes, const int8_t (&table)[16]) {
  return {{U8(look_up(table, U32(codes.halves[0]))), U8(look_up(table, U32(codes.halves[1])))}};
}

template <int kCount, int kHalf>
constexpr int zipped(int i) {
  return i % 2 * kCount + kHalf * kCount / 2 + i / 2;
}

// One half of the elements of `low` and of `high`, interleaved.
template <class V>
TQ_INLINE V zip(V low, V high, int half) {
  constexpr int kCount = sizeof low / sizeof low[0];
  return half ? shuffle<zipped<kCount, 1>>(low, high) : shuffle<zipped<kCount, 0>>(low, high);
}

// Vector `index` of the codes, in their natural order.
TQ_INLINE I32 widen_codes(Codes codes, int index) {
  return I32(zip(U16(zip(codes.halves[index / 4], U8{}, index / 2 % 2)), U16{}, index % 2));
}

// Vector `index` of 32 signed bytes.
TQ_INLINE I32 widen_signed(const uint8_t* source, int index) {
  source += index * kLanes;
  const U8 bytes = U8(U32{load<uint32_t>(source)});
  const U16 pairs = U16(zip(bytes, bytes, 0));
  return I32(zip(pairs, pairs, 0)) >> 24;
}

// With TQ_WIDENS_TO_SHORTS, `signed_shorts(source)` gives a vector of int16 from signed bytes, and
// `add_pair_products` takes two of those.

}  // namespace tq::portable::attention
