// Plain C++ on 16-byte vectors, for any CPU. This file also defines what an instruction set must
// provide: the others have the same names with the same meanings.
#pragma once

#include "cpu/formats/common/scheme.h"
#include "cpu/kernels/vector.h"

namespace tq::portable {

inline constexpr int kRegisters = 16;
inline constexpr bool kShiftsBytes = false;  // whether one instruction shifts each byte

// The register tile: weight vectors (whole panels of them) by tokens.
inline constexpr int kTileVectors = 4;
inline constexpr int kInt8TileTokens = 2;
inline constexpr int kFloatTileTokens = 2;
// Up to this many tokens get kernels that read packed bytes directly. There are none here, to keep
// the build short.
inline constexpr int kDecodeTokens = 0;

// a * b + c, fused or not.
TQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

// To nearest even, for |v| < 2^22: adding 1.5 * 2^23 leaves the integer in the mantissa.
TQ_INLINE I32 round_to_int(F32 v) { return I32(U32(v + 0x1.8p23f) - 0x4b400000u); }

TQ_INLINE U32 widen(Shorts v) { return convert<U32>(v); }
TQ_INLINE U32 widen(Bytes v) { return convert<U32>(v); }

// Narrow lanes whose values fit: unsigned ones to 16 bits, signed ones to 8.
TQ_INLINE Shorts low_shorts(U32 v) { return convert<Shorts>(v); }
TQ_INLINE Bytes low_bytes(I32 v) { return convert<Bytes>(v); }

inline F32 from_halves(Shorts v) {
  const I32 bits = I32(widen(v)), size = bits & 0x7fff;
  const I32 subnormal = I32(convert<F32>(size) * 0x1p-24f);
  const I32 rebiased = (size << 13) + (size >= 0x7c00 ? (255 - 31) << 23 : (127 - 15) << 23);
  return F32(U32(size < 0x400 ? subnormal : rebiased) | U32(bits & 0x8000) << 16);
}

inline Shorts to_halves(F32 v) {
  const U32 size = U32(v) & 0x7fffffffu;
  // Next to 0.5, a float's last bit is worth FP16's smallest subnormal.
  const U32 subnormal = U32(F32(size) + 0.5f) - 0x3f000000u;
  const U32 normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U32 finite = F32(size) < 0x1p-14f ? subnormal : min(normal, U32{} + 0x7c00);
  return low_shorts((size > 0x7f800000u ? U32{} + 0x7e00 : finite) | (U32(v) >> 16 & 0x8000));
}

// table[i] for each byte i, which is below 16.
inline U32 look_up(const int8_t (&table)[16], U32 indices) {
  I8 entries{};
  for (int i = 0; i < kVectorBytes; ++i) entries[i] = table[U8(indices)[i]];
  return U32(entries);
}

// table[i] for each lane i.
inline U32 gather(const uint32_t* table, U32 indices) {
  return U32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

// The same, by one byte of each of kLanes words in memory.
inline U32 gather(const uint32_t* table, const uint8_t* words, int byte) {
  const uint8_t* at = words + byte;
  return U32{table[at[0]], table[at[4]], table[at[8]], table[at[12]]};
}

// The same value, which the compiler must finish here where that saves registers.
TQ_INLINE I32 pinned(I32 v) { return v; }

// A pair of int16 in each lane, as `a` of the next function.
TQ_INLINE U32 as_pairs(U32 v) { return v; }

// sum + the products of each pair in `a` with pair `index` of `pairs`, which come in fours.
TQ_INLINE I32 add_pair_products(I32 sum, U32 a, const int16_t* pairs, int index) {
  return sum + (I32(a << 16) >> 16) * pairs[2 * index] + (I32(a) >> 16) * pairs[2 * index + 1];
}

// Exact sums of (code - offset) * x. A run is a partial sum over kRunSteps steps of one group, held
// in whatever form the instruction set likes.
template <Scheme S>
struct Dot {
  static constexpr int kRunSteps = S.group_steps;
  // What `operand` leaves codes too large by. If not zero, a run begins as
  // `start`, given the sums of its x at positions 0 and 1, and 2 and 3, of each step.
  static constexpr int kOffset = S.offset;
  static_assert(2 * 128 * kMaxActivation <= INT16_MAX);

  static TQ_INLINE int32_t start(int low_pairs, int high_pairs) {
    return -kOffset * (low_pairs + high_pairs);
  }
  // A step's codes, as `first` and `add` take them.
  static TQ_INLINE U32 operand(U32 codes) { return codes; }
  // A run of one step, and a run with one step more. `group` is the activations of a group.
  static TQ_INLINE I32 first(U32 operand, const int8_t* group, int step) {
    const U32 x = splat_word(group + 4 * step);
    const auto even = [](U32 v) { return I16(U16(v) << 8) >> 8; };
    const U32 pairs = U32(even(operand) * even(x) + (I16(operand) >> 8) * (I16(x) >> 8));
    return (I32(pairs << 16) >> 16) + (I32(pairs) >> 16);
  }
  static TQ_INLINE I32 add(I32 run, U32 operand, const int8_t* group, int step) {
    return run + first(operand, group, step);
  }
  // sum + a run's value.
  static TQ_INLINE I32 add_total(I32 sum, I32 run) { return sum + run; }
  // Signed byte `index` of `scales`, as `add_scaled` takes it to give sum + run's value * scale.
  static TQ_INLINE I32 multiplier(U32 scales, int index) { return signed_byte(scales, index); }
  static TQ_INLINE I32 add_scaled(I32 sum, I32 run, I32 multiplier) {
    return sum + run * multiplier;
  }
};

// Turns the four codes of Minifloat M in each lane, each in the low bits of a byte with anything
// above it, into their values divided by kCorrection, a power of two.
template <class M>
struct Decoder {
  static constexpr float kCorrection = M::kHalfCorrection;

  static inline void decode(U32 codes, F32 (&values)[4]) {
    for (int i = 0; i < 4; ++i) {
      const U32 top = codes >> 8 * i << (16 - M::kBits) & 0xffff;
      values[i] = from_halves(low_shorts(M::as_halves(U16(top))));
    }
  }
};

// Empty unless there is a BF16 dot product; see avx512.h.
struct BFloatPairs {};

// Empty unless there is a product of small int8 matrices; see i8mm.h.
struct Int8Matrices {};

}  // namespace tq::portable
