// causal_conv, for some channels of one sequence.
//
// A state and a weight have each channel's taps side by side. They are transposed once, so that a
// vector holds one tap of many channels, and the inputs then go round a ring of such rows.
#pragma once

#include "cpu/layer/recurrent.h"
#include "cpu/moe/kernels/gating.h"

namespace tq::TQ_ISA {

using TapRows = float[kMaxTaps][cpu::kConvChannels];

// Calls visit(taps), with a constant for the usual counts: the transposes then become shuffles.
template <class Visit>
TQ_INLINE void with_taps(int taps, Visit visit) {
  if (taps == 4) return visit(4);
  if (taps == 3) return visit(3);
  visit(taps);
}

inline void load_taps(const void* source, DType dtype, int channels, int taps, TapRows& rows) {
  float flat[kMaxTaps * cpu::kConvChannels];
  to_floats(source, dtype, channels * taps, flat);
  with_taps(taps, [&](int count) TQ_INLINE_LAMBDA {
    for (int c = 0; c < channels; ++c) {
      for (int k = 0; k < count; ++k) rows[k][c] = flat[c * count + k];
    }
  });
}

inline void store_taps(const TapRows& ring, int oldest, int channels, int taps, void* target,
                       DType dtype) {
  float flat[kMaxTaps * cpu::kConvChannels];
  const float* rows[kMaxTaps];
  for (int k = 0; k < kMaxTaps; ++k) rows[k] = ring[(oldest + k) % taps];
  with_taps(taps, [&](int count) TQ_INLINE_LAMBDA {
    for (int c = 0; c < channels; ++c) {
      for (int k = 0; k < count; ++k) flat[c * count + k] = rows[k][c];
    }
  });
  finish({flat, 0, nullptr, nullptr, 1, channels * taps, target, 0, nullptr, dtype});
}

// A gated input is rounded as the state will hold it, so no result depends on where a call ends.
template <DType kType>
TQ_INLINE F32 rounded_to(F32 v) {
  F32 stored;
  store_floats<kType>(&stored, v, kLanes);
  return load_floats<kType>(&stored, kLanes);
}

template <DType kType>
void convolve_as(const Convolution p, int64_t sequence, int first, int count) {
  constexpr int kBytes = kSize<kType>, kTokensAhead = 4;
  const auto at = [](const void* data, int64_t index) TQ_INLINE_LAMBDA {
    return static_cast<char*>(const_cast<void*>(data)) + index * kBytes;
  };
  alignas(64) TapRows weight, ring;
  char* state = at(p.state, (sequence * p.channels + first) * p.taps);
  load_taps(at(p.weight, int64_t{first} * p.taps), kType, count, p.taps, weight);
  load_taps(state, kType, count, p.taps, ring);
  int oldest = 0;
  for (int64_t t = 0; t < p.length; ++t) {
    const char* x = at(p.x.data, sequence * p.x.sequence_stride + t * p.x.token_stride + first);
    char* y = at(p.y, (sequence * p.length + t) * p.channels + first);
    float* newest = ring[oldest];
    oldest = oldest + 1 == p.taps ? 0 : oldest + 1;
    for_each_vector(count, [&](int64_t i, int lanes) TQ_INLINE_LAMBDA {
      const auto part = [&](int64_t which) TQ_INLINE_LAMBDA {
        const char* source = at(x, which * p.channels + i);
        prefetch(reinterpret_cast<uintptr_t>(source) + kTokensAhead * p.x.token_stride * kBytes);
        return load_floats<kType>(source, lanes);
      };
      store_floats(newest + i, p.gated ? rounded_to<kType>(part(0) * part(2)) : part(0), lanes);
      F32 sum = p.bias ? load_floats<kType>(at(p.bias, first + i), lanes) : F32{};
      for (int k = 0, row = oldest; k < p.taps; ++k, row = row + 1 == p.taps ? 0 : row + 1) {
        sum = fma(load_floats(weight[k] + i, lanes), load_floats(ring[row] + i, lanes), sum);
      }
      if (p.silu) sum = times_sigmoid(sum, sum);
      store_floats<kType>(at(y, i), p.gated ? sum * part(1) : sum, lanes);
    });
  }
  store_taps(ring, oldest, count, p.taps, state, kType);
}

inline void convolve(const Convolution& p, int64_t sequence, int first, int count) {
  with_dtype(p.dtype, [&]<DType kType> { convolve_as<kType>(p, sequence, first, count); });
}

}  // namespace tq::TQ_ISA
