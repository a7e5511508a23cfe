// The values of FPx codes, for building look-up tables at compile time.
#pragma once

#include "cpu/kernels/vector.h"

namespace tq::TQ_ISA {

template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kExponent = kExponentBits;
  static constexpr int kMantissa = kMantissaBits;
  static constexpr int kBits = 1 + kExponent + kMantissa;
  static constexpr int kSign = 1 << (kBits - 1);
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;

  // The smallest positive value. Every value is a whole multiple of it.
  static constexpr float kUnit = 2.0f / (1 << (kBias + kMantissa));

  static constexpr int units(int code) {
    const int exponent = (code & (kSign - 1)) >> kMantissa, mantissa = code % (1 << kMantissa);
    const int size = exponent ? (mantissa + (1 << kMantissa)) << (exponent - 1) : mantissa;
    return code & kSign ? -size : size;
  }

  static constexpr int kMaxUnits = units(kSign - 1);

  // Each 16-bit lane holds a code in its top bits. Gives FP16 bits of 2^(kBias - 15) times its
  // value: the fields keep their meaning, subnormals too, and only the exponent's bias differs.
  static TQ_INLINE U32 as_halves(U16 top) {
    constexpr uint16_t kFields = 0x8000 | (kSign - 1) << (10 - kMantissa);
    return U32(U16(I16(top) >> (5 - kExponent)) & kFields);
  }

  static constexpr float kHalfCorrection = 1 << (15 - kBias);
};

}  // namespace tq::TQ_ISA
