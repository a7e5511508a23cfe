// The elementwise steps of an expert feed-forward layer. Every one passes a NaN on.
#pragma once

#include "cpu/kernels/convert.h"

namespace tq::TQ_ISA {

TQ_INLINE F32 at_most(F32 v, float limit) { return v > limit ? splat(limit) : v; }
TQ_INLINE F32 at_least(F32 v, float limit) { return v < limit ? splat(limit) : v; }

// Horner's rule, highest power first.
template <int kCount>
TQ_INLINE F32 polynomial(F32 x, const float (&coefficients)[kCount]) {
  F32 sum = splat(coefficients[0]);
  TQ_UNROLL for (int i = 1; i < kCount; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, to about 2e-7. The clamp's ends give 0 and infinity.
TQ_INLINE F32 exp(F32 x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  x = at_most(at_least(x, -88), 89);
  const I32 n = round_to_int(x * kLog2E);
  const F32 r = x - convert<F32>(n) * kLn2High - convert<F32>(n) * kLn2Low;
  return F32((U32(n) + 127) << 23) *
         polynomial(r, {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f});
}

// value * sigmoid(x)
TQ_INLINE F32 times_sigmoid(F32 value, F32 x) { return value / (1 + exp(-x)); }

// The normal distribution function, to 1e-7: Abramowitz and Stegun's formula 26.2.17.
TQ_INLINE F32 normal_cdf(F32 x) {
  constexpr float kDensityAtZero = 0.39894228f;
  const F32 t = 1 / (1 + 0.2316419f * max(x, -x));
  const F32 series =
      t * polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f});
  const F32 tail = kDensityAtZero * exp(-0.5f * x * x) * series;
  return x > 0 ? 1 - tail : tail;
}

TQ_INLINE F32 gated(const cpu::Gating& gating, F32 gate, F32 up) {
  using enum cpu::Gating::Kind;
  switch (gating.kind) {
    case silu:
      return times_sigmoid(gate, gate) * up;
    case gelu:
      return gate * normal_cdf(gate) * up;
    case gelu_tanh:  // (1 + tanh(z)) / 2 = sigmoid(2z), and 1.5957691 = 2 * sqrt(2 / pi)
      return times_sigmoid(gate, 1.5957691f * gate * (1 + 0.044715f * gate * gate)) * up;
    case relu:
      return at_least(gate, 0) * up;
    case clamped_swiglu:
      gate = at_most(gate, gating.limit);
      up = at_most(at_least(up, -gating.limit), gating.limit);
      return times_sigmoid(gate, gating.alpha * gate) * (up + 1);
  }
  __builtin_unreachable();
}

inline void apply_gating(cpu::Gating gating, float* gates, int64_t stride, const float* ups,
                         int64_t ups_stride, int tokens, int columns) {
  for (int t = 0; t < tokens; ++t) {
    float* gate = gates + t * stride;
    const float* up = ups + t * ups_stride;
    for_each_vector(columns, [&](int64_t i, int lanes) TQ_INLINE_LAMBDA {
      const F32 value = gated(gating, load_floats(gate + i, lanes), load_floats(up + i, lanes));
      store_floats(gate + i, value, lanes);
    });
  }
}

inline void add_scaled(const float* x, float scale, int64_t count, float* total) {
  for_each_vector(count, [=](int64_t i, int lanes) TQ_INLINE_LAMBDA {
    const F32 sum = fma(load_floats(x + i, lanes), splat(scale), load_floats(total + i, lanes));
    store_floats(total + i, sum, lanes);
  });
}

}  // namespace tq::TQ_ISA
