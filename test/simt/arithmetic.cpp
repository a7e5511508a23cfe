// 16-bit floats, and the other instructions that one thread runs alone.
#include <array>

#include "cuda/ptx.cuh"

using tq::DType;
using tq::cuda::Level;

namespace simt {

float widen(DType type, uint16_t bits) {
  if (type == DType::bf16) return __uint_as_float(uint32_t{bits} << 16);
  static const auto table = [] {
    std::array<float, 1 << 16> values;
    for (int i = 0; i < 1 << 16; ++i) {
      const int exponent = i >> 10 & 31, mantissa = i & 1023;
      const float finite = std::ldexp(exponent ? 1024 + mantissa : mantissa, max(exponent, 1) - 25);
      values[i] = (i >> 15 ? -1 : 1) * (exponent < 31 ? finite : mantissa ? NAN : INFINITY);
    }
    return values;
  }();
  return table[bits];
}

uint16_t round_to(DType type, float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t bits = __float_as_uint(value), magnitude = bits & 0x7fffffff;
  if (type == DType::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  // A subnormal is a count of 2^-24, which adding 0.5 rounds to. A carry goes into the exponent.
  const uint32_t field =
      magnitude < 0x38800000
          ? __float_as_uint(std::abs(value) + 0.5f) - __float_as_uint(0.5f)
          : ((magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13) - ((127 - 15) << 10);
  return (bits >> 16 & 0x8000) | std::min(field, 0x7c00u);
}

uint32_t subtract_pair(DType type, uint32_t a, uint32_t b) {
  if (type == DType::bf16) require_level(Level::sm80);
  return round_to(type, widen(type, a) - widen(type, b)) |
         uint32_t{round_to(type, widen(type, a >> 16) - widen(type, b >> 16))} << 16;
}

// A product is exact in FP32. The sum is cut to an odd last bit if inexact, so that it rounds once.
uint32_t multiply_add_pair(DType type, uint32_t a, uint32_t b, uint32_t c) {
  if (type == DType::bf16) require_level(Level::sm80);
  const auto half = [&](int shift) -> uint32_t {
    const double exact =
        double{widen(type, a >> shift)} * widen(type, b >> shift) + widen(type, c >> shift);
    const float near = exact;
    const uint32_t cut = __float_as_uint(near) - (std::abs(near) > std::abs(exact));
    return round_to(type, near == exact || std::isnan(near) ? near : __uint_as_float(cut | 1));
  };
  return half(0) | half(16) << 16;
}

}  // namespace simt

namespace tq::cuda::ptx {

using namespace simt;

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = (low | uint64_t{high} << 32) >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  require_level(Level::sm80);
  return round_pair<DType::bf16>(widen(DType::bf16, a) * widen(DType::bf16, b),
                                 widen(DType::bf16, a >> 16) * widen(DType::bf16, b >> 16));
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

// Rounded to 12 bits, which is about as wrong as the manual allows.
float fast_tanh(float x) {
  return std::isnan(x) ? x : __uint_as_float((__float_as_uint(std::tanh(x)) + 0x800) & ~0xfff);
}

float f16_to_float(uint16_t bits) { return widen(DType::f16, bits); }

}  // namespace tq::cuda::ptx
