// activation(gate) * up, in FP32, between the products of an expert. Every step passes a NaN on.
#include "elements.h"

// In the order of torchqkern.reference.moe.ACTIVATIONS.
enum Activation { kSilu, kGelu, kGeluTanh, kRelu, kClampedSwiglu };

struct Gating {
  long columns, activation;
};

struct Clamping {
  float alpha, limit;
};

TQ_INLINE float at_most(float value, float limit) { return value > limit ? limit : value; }
TQ_INLINE float at_least(float value, float limit) { return value < limit ? limit : value; }
TQ_INLINE float times_sigmoid(float value, float x) { return value / (1.0f + exp(-x)); }

// Metal has no erf. This is Abramowitz and Stegun's formula 26.2.17, good to 1e-7.
TQ_INLINE float normal_cdf(float x) {
  const float t = 1.0f / (1.0f + 0.2316419f * abs(x));
  const float series =
      t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f))));
  const float tail = 0.39894228f * exp(-0.5f * x * x) * series;
  return x > 0.0f ? 1.0f - tail : tail;
}

TQ_INLINE float gated(float gate, float up, long activation, float alpha, float limit) {
  if (activation == kSilu) return times_sigmoid(gate, gate) * up;
  if (activation == kGelu) return gate * normal_cdf(gate) * up;
  if (activation == kRelu) return at_least(gate, 0.0f) * up;
  if (activation == kGeluTanh) {  // (1 + tanh(z)) / 2 = sigmoid(2z)
    return times_sigmoid(gate, 1.5957691f * gate * (1.0f + 0.044715f * gate * gate)) * up;
  }
  gate = at_most(gate, limit);
  return times_sigmoid(gate, alpha * gate) * (at_most(at_least(up, -limit), limit) + 1.0f);
}

// gate_up: (choices, 2 * columns); out: (choices, columns)
kernel void tq_gate(const device float* gate_up [[buffer(0)]], device float* out [[buffer(1)]],
                    constant Gating& job [[buffer(2)]], constant Clamping& clamping [[buffer(3)]],
                    uint3 position [[thread_position_in_grid]]) {
  if (position.x >= job.columns) return;
  const device float* gate = gate_up + 2 * job.columns * position.y + position.x;
  out[job.columns * position.y + position.x] =
      gated(gate[0], gate[job.columns], job.activation, clamping.alpha, clamping.limit);
}
