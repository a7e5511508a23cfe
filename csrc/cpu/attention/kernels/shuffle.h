// A shuffle of any vector type, in any compiler.
#pragma once

#include <utility>

#include "cpu/kernels/vector.h"

namespace tq::TQ_ISA::attention {

// Element i of the result is element kSource(i) of a and b laid end to end.
template <auto kSource, class V>
TQ_INLINE V shuffle(V a, V b) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) TQ_INLINE_LAMBDA {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, kSource(kIndex)...);
#else
    return __builtin_shuffle(a, b, decltype(a == b){kSource(kIndex)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

}  // namespace tq::TQ_ISA::attention
