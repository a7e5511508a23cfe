// The vectors of the quantizers. Each lane holds another block, so a search reads as scalar code,
// needs no horizontal sum, and gives the same bits at any vector width.
#pragma once

#include <cstdint>

#include "formats/search.h"

namespace tq::TQ_ISA::quantize {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats splat(float value) { return value - Floats{}; }
inline Ints bits_of(Floats v) { return reinterpret_cast<Ints>(v); }
inline Floats from_bits(Ints v) { return reinterpret_cast<Floats>(v); }
inline Ints to_ints(Floats v) { return __builtin_convertvector(v, Ints); }

inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats abs(Floats v) { return from_bits(bits_of(v) & INT32_MAX); }
inline Floats clamp(Floats v, float low, float high) {
  Floats bounds[] = {splat(low), splat(high)};
#if defined(__SSE2__)
  // With bounds that it knows, GCC compares and blends in place of one min and one max.
  asm("" : "+x"(bounds[0]), "+x"(bounds[1]));
#endif
  return min(max(v, bounds[0]), bounds[1]);
}

inline Floats with_sign_of(Floats magnitude, Floats sign) {
  return from_bits(bits_of(magnitude) | (bits_of(sign) & INT32_MIN));
}

// To the nearest integer, for |v| < 2^22: the sum has no bits left for a fraction.
inline Floats round(Floats v) { return v + 0x1.8p23f - 0x1.8p23f; }

struct Numbers {
  using Float = Floats;
  using Int = Ints;

  static Floats splat(float value) { return quantize::splat(value); }
  static Floats abs(Floats v) { return quantize::abs(v); }
  static Floats min(Floats a, Floats b) { return quantize::min(a, b); }
  static Floats max(Floats a, Floats b) { return quantize::max(a, b); }
  static Ints one_if(Ints mask) { return -mask; }
};
using Search = tq::Search<Numbers>;

inline constexpr float kHalfMax = 65504.0f;
inline constexpr float kHalfMinNormal = 0x1p-14f;
inline constexpr float kHalfMinSubnormal = 0x1p-24f;

// The nearest finite FP16 value. Adding 2^13 times v's binade pushes out the bits that FP16 lacks.
inline Floats round_to_half(Floats v) {
  const Floats magnitude = min(abs(v), splat(kHalfMax));
  const Floats binade = max(from_bits(bits_of(magnitude) & 0x7f800000), splat(kHalfMinNormal));
  return with_sign_of(magnitude + binade * 0x1p13f - binade * 0x1p13f, v);
}

// The FP16 encoding of a value from round_to_half.
inline Ints half_bits(Floats v) {
  const Floats magnitude = abs(v);
  const Ints normal = (bits_of(magnitude) >> 13) - ((127 - 15) << 10);
  const Ints subnormal = to_ints(min(magnitude, splat(kHalfMinNormal)) / kHalfMinSubnormal);
  return (magnitude < kHalfMinNormal ? subnormal : normal) | ((bits_of(v) >> 16) & 0x8000);
}

}  // namespace tq::TQ_ISA::quantize
