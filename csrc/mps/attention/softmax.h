// The elementwise steps of the online softmax. Every one passes a NaN on.
#pragma once

#include "elements.h"

// The maximum to take weights against: while nothing is visible, any finite number.
TQ_INLINE float usable(float maximum) { return maximum == -INFINITY ? 0.0f : maximum; }

TQ_INLINE float weight_of(float logit, float base) {
  return logit == -INFINITY ? 0.0f : fast::exp(logit - base);
}

// A split's result for one query is its maximum, its total, and then its sums of values.
constant constexpr uint kPartialHeader = 2;

struct Ending {
  float factor;  // for the sums of values
  float logsumexp;
};

// `total` and the sums are weighted against `maximum`. With no sink, `sink` is -infinity.
TQ_INLINE Ending end_softmax(float maximum, float total, float sink) {
  const float base = usable(max(maximum, sink)), share = weight_of(maximum, base);
  const float whole = total * share + weight_of(sink, base);
  return {whole == 0.0f ? 0.0f : share / whole, base + log(whole)};
}

TQ_INLINE float sink_of(const device uchar* sinks, uint head, long type) {
  return type == kAbsent ? -INFINITY : load_float(sinks, head, type);
}
