// What neon.h and i8mm.h share; see portable.h. A panel's 16 rows are four vectors.
#pragma once

#include <arm_neon.h>

#include "cpu/formats/common/scheme.h"
#include "cpu/kernels/vector.h"

namespace tq::TQ_ISA {

inline constexpr int kRegisters = 32;
inline constexpr bool kShiftsBytes = true;

inline constexpr int kTileVectors = 4;
inline constexpr int kFloatTileTokens = 6;
inline constexpr int kDecodeTokens = 4;

TQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
TQ_INLINE I32 round_to_int(F32 v) { return vcvtnq_s32_f32(v); }
TQ_INLINE F32 from_halves(Shorts v) { return vcvt_f32_f16(float16x4_t(v)); }
TQ_INLINE Shorts to_halves(F32 v) { return Shorts(vcvt_f16_f32(v)); }
TQ_INLINE U32 widen(Shorts v) { return vmovl_u16(v); }
TQ_INLINE Shorts low_shorts(U32 v) { return vmovn_u32(v); }

TQ_INLINE U32 widen(Bytes v) {
  const uint8x8_t twice = uint8x8_t(vdup_n_u32(__builtin_bit_cast(uint32_t, v)));
  return widen(vget_low_u16(vmovl_u8(twice)));
}

TQ_INLINE Bytes low_bytes(I32 v) {
  const U32 bytes = U32(vqtbl1q_u8(U8(v), U8{0, 4, 8, 12}));
  return __builtin_bit_cast(Bytes, uint32_t{bytes[0]});
}

TQ_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  return U32(vqtbl1q_s8(vld1q_s8(table), U8(indices)));
}

TQ_INLINE U32 gather(const uint32_t* table, U32 indices) {
  const uint64_t low = uint64x2_t(indices)[0], high = uint64x2_t(indices)[1];
  return U32{table[uint32_t(low)], table[low >> 32], table[uint32_t(high)], table[high >> 32]};
}

TQ_INLINE U32 gather(const uint32_t* table, const uint8_t* words, int byte) {
  const uint8_t* at = words + byte;
  return U32{table[at[0]], table[at[4]], table[at[8]], table[at[12]]};
}

// The first of each pair goes to the low half of the vector, and the second to the high half.
TQ_INLINE U32 as_pairs(U32 v) {
  return U32(vqtbl1q_u8(U8(v), U8{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
}

// Makes the compiler finish a value here. It would otherwise start many sums at once, and spill.
TQ_INLINE I32 pinned(I32 v) {
  asm volatile("" : "+w"(v));
  return v;
}

template <int kLane>
TQ_INLINE I32 add_lane_products(I32 sum, I16 a, I16 b) {
  sum = vmlal_laneq_s16(sum, vget_low_s16(a), b, kLane);
  return vmlal_high_laneq_s16(sum, a, b, kLane + 1);
}

TQ_INLINE I32 add_pair_products(I32 sum, U32 a, const int16_t* pairs, int index) {
  const I16 four = load<I16>(pairs + index / 4 * 8);
  if (index % 4 == 0) return add_lane_products<0>(sum, I16(a), four);
  if (index % 4 == 1) return add_lane_products<2>(sum, I16(a), four);
  if (index % 4 == 2) return add_lane_products<4>(sum, I16(a), four);
  return add_lane_products<6>(sum, I16(a), four);
}

// This is assembly because GCC copies the accumulator around the intrinsic.
template <int kLane>
TQ_INLINE I32 dot(I32 sum, I8 codes, I8 x) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(codes), "w"(x), "i"(kLane));
  return sum;
}

// sdot takes signed codes and can pick its four activations from a vector of 16, so one load serves
// four steps. With kCentered, codes lose their offset as they are unpacked.
template <Scheme S, bool kCentered>
struct SignedDot {
  static constexpr int kRunSteps = S.group_steps;
  static constexpr int kOffset = kCentered ? 0 : S.offset;

  static TQ_INLINE int32_t start(int low_pairs, int high_pairs) {
    return -kOffset * (low_pairs + high_pairs);
  }
  static TQ_INLINE U32 operand(U32 codes) { return subtract_bytes(codes, S.offset - kOffset); }
  static TQ_INLINE I32 add(I32 run, U32 operand, const int8_t* group, int step) {
    const I8 codes = I8(operand), x = load<I8>(group + step / 4 * 16);
    if (step % 4 == 0) return dot<0>(run, codes, x);
    if (step % 4 == 1) return dot<1>(run, codes, x);
    if (step % 4 == 2) return dot<2>(run, codes, x);
    return dot<3>(run, codes, x);
  }
  static TQ_INLINE I32 first(U32 operand, const int8_t* group, int step) {
    return add(I32{}, operand, group, step);
  }
  static TQ_INLINE I32 add_total(I32 sum, I32 run) { return sum + run; }
  static TQ_INLINE I32 multiplier(U32 scales, int index) {
    return S.has_minimum ? I32(scales >> 8 * index & 0xff) : signed_byte(scales, index);
  }
  static TQ_INLINE I32 add_scaled(I32 sum, I32 run, I32 multiplier) {
    return pinned(sum + run * multiplier);
  }
};

// Codes become FP16 by moving bits, and fcvtl widens subnormals whatever the flush-to-zero mode.
template <class M>
struct Decoder {
  static constexpr float kCorrection = M::kHalfCorrection;

  static TQ_INLINE void decode(U32 codes, F32 (&values)[4]) {
    const U16 pairs = U16(as_pairs(codes));
    const auto even = float16x8_t(M::as_halves(pairs << (16 - M::kBits)));
    const auto odd = float16x8_t(M::as_halves(pairs << (8 - M::kBits)));
    values[0] = vcvt_f32_f16(vget_low_f16(even));
    values[1] = vcvt_f32_f16(vget_low_f16(odd));
    values[2] = vcvt_high_f32_f16(even);
    values[3] = vcvt_high_f32_f16(odd);
  }
};

struct BFloatPairs {};

}  // namespace tq::TQ_ISA
