// The elementwise steps of the online softmax. Every one passes a NaN on.
#pragma once

#include "cpu/attention/kernels/lanes.h"

namespace tq::TQ_ISA::attention {

// e^x = power * (1 + rest), where power = 2^n. For |x| < 87.
struct Exponential {
  F32 power, rest;

  TQ_INLINE explicit Exponential(F32 x) {
    constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves n's biased exponent in the low bits
    const F32 rounded = fma(x, splat(kLog2E), splat(kRounder));
    const F32 r = fma(rounded - kRounder, splat(-kLn2), x);
    power = F32(U32(rounded) << 23);
    constexpr float kSeries[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    F32 sum = splat(1.0f / 720);
    TQ_UNROLL for (float coefficient : kSeries) sum = fma(sum, r, splat(coefficient));
    rest = sum * r;
  }
};

// e^(logit - maximum). Weights below 2e-35 are zero, which keeps slow subnormals out of the sums.
TQ_INLINE F32 weight_of(F32 logit, F32 maximum) {
  const F32 x = logit - maximum;
  const Exponential e(x);
  return x < -80 ? F32{} : fma(e.power, e.rest, e.power);
}

// The maximum to take weights against: while nothing is visible, any finite number.
TQ_INLINE F32 usable(F32 maximum) { return maximum == -kInfinity ? F32{} : maximum; }

// Turns products of queries and keys into logits.
class Scaling {
 public:
  TQ_INLINE explicit Scaling(const Logits& logits) : softcap_(logits.softcap), gain_(logits.scale) {
    if (softcap_ > 0) gain_ = max(min(gain_ / softcap_ * 2, __FLT_MAX__), -__FLT_MAX__);
  }

  // tanh(x / 2) = (e^x - 1) / (e^x + 1), with a numerator that stays accurate near zero.
  TQ_INLINE F32 operator()(F32 product) const {
    if (softcap_ == 0) return product * gain_;
    const Exponential e(min(splat(kSaturated), max(splat(-kSaturated), product * gain_)));
    const F32 above_one = fma(e.power, e.rest, e.power - 1);
    return above_one * softcap_ / (above_one + 2);
  }

 private:
  static constexpr float kSaturated = 18;  // e^18 * kMaxSoftcap is finite, and tanh(9) rounds to 1
  float softcap_, gain_;
};

// A bias of -infinity hides a key, even one whose logit is NaN.
TQ_INLINE F32 biased(F32 logit, F32 bias) { return bias == -kInfinity ? bias : logit + bias; }

}  // namespace tq::TQ_ISA::attention
