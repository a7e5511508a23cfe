// The gated delta rule, for a run of one head's tokens. For each in turn:
//
//   S = decay * S      S += key (write * (value - key^T S))      output = query^T S
//
// The columns of S do not meet, so a strip of them takes all tokens while it stays in L1. One pass
// over the strip writes a token, reads its output, and reads what the next token's key recalls.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/layer/recurrent.h"

namespace tq::TQ_ISA {

// kVectors vectors from `column` on. Only a strip of one may have fewer `lanes` than kLanes.
template <int kVectors>
TQ_INLINE void walk_strip(cpu::DeltaRun& run, float* state, int column, int lanes) {
  constexpr int kWidth = kVectors * kLanes;
  const int rows = run.key_dim, tokens = run.tokens;
  // The state's own rows are a power of two apart, and would share a few of the cache's sets.
  alignas(64) float strip[kMaxStateSide * kWidth];
  F32 recalled[kVectors] = {};
  for (int r = 0; r < rows; ++r) {
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 s = load_floats(state + r * run.value_dim + column + v * kLanes, lanes);
      store(strip + r * kWidth + v * kLanes, s);
      recalled[v] = fma(splat(run.keys[0][r]), s, recalled[v]);
    }
  }
  for (int t = 0; t < tokens; ++t) {
    const bool is_last = t + 1 == tokens;
    const float *query = run.queries[t], *key = run.keys[t], *next_key = run.keys[t + !is_last];
    const F32 decay = splat(run.decays[t]);
    float* values = run.values[t] + column;
    F32 change[kVectors], output[kVectors] = {};
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      change[v] = fma(-decay, recalled[v], load_floats(values + v * kLanes, lanes)) * run.writes[t];
      recalled[v] = F32{};
    }
    float* target = is_last ? state + column : strip;
    const int stride = is_last ? run.value_dim : kWidth;
    TQ_UNROLL_TWICE for (int r = 0; r < rows; ++r) {
      const F32 q = splat(query[r]), k = splat(key[r]), next = splat(next_key[r]);
      TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 s = fma(k, change[v], decay * load<F32>(strip + r * kWidth + v * kLanes));
        store_floats(target + r * stride + v * kLanes, s, lanes);
        output[v] = fma(q, s, output[v]);
        recalled[v] = fma(next, s, recalled[v]);
      }
    }
    TQ_UNROLL for (int v = 0; v < kVectors; ++v)
        store_floats(values + v * kLanes, output[v], lanes);
  }
}

inline void delta_rule(cpu::DeltaRun& run, float* state) {
  constexpr int kVectors = kLanes == 4 ? 4 : 2;  // a cache line or two, and sums to fill the pipes
  const int columns = run.value_dim;
  for (int i = 0; i < run.key_dim * columns; i += 16) {  // in order, which memory serves fastest
    prefetch(reinterpret_cast<uintptr_t>(state + i));
  }
  int column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    walk_strip<kVectors>(run, state, column, kLanes);
  }
  for (; column < columns; column += kLanes) {
    walk_strip<1>(run, state, column, min(columns - column, kLanes));
  }
}

}  // namespace tq::TQ_ISA
