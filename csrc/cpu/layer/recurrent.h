// The steps of a recurrent layer. Each walks its tokens in order, in FP32, and moves a state in
// place. Threads share out the sequences, and their channels or heads.
#pragma once

#include "common/recurrent.h"

namespace tq::cpu {

struct Machine;

inline constexpr int kConvChannels = 128;  // of one task
inline constexpr int kRunTokens = 32;

// Some tokens of one head, as the delta rule takes them.
struct alignas(64) DeltaRun {
  using Rows = float[kRunTokens][kMaxStateSide];

  Rows queries, keys;
  Rows values;  // which give way to the outputs
  float decays[kRunTokens], writes[kRunTokens];
  int tokens, key_dim, value_dim;
};

void causal_conv(const Machine& machine, const Convolution& problem);
void gated_delta(const Machine& machine, const GatedDelta& problem);

}  // namespace tq::cpu
