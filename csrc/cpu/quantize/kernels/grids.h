// The sets of levels that a scaled weight is rounded to. A grid gives the level nearest to a value,
// and that level's code as the format stores it.
#pragma once

#include <type_traits>

#include "cpu/quantize/kernels/lanes.h"

namespace tq::TQ_ISA::quantize {

// The integers from Low to High; the code of Low is 0.
template <int Low, int High>
struct IntegerGrid {
  static constexpr float kLow = Low, kHigh = High;

  static Floats nearest(Floats v) { return round(clamp(v, kLow, kHigh)); }
  static Ints code(Floats v) { return to_ints(nearest(v)) - Low; }
};

// That of a format's description.
template <class F>
using GridOf =
    std::conditional_t<F::kHasTable, TableGrid<Numbers, F>, IntegerGrid<F::kLow, F::kHigh>>;

}  // namespace tq::TQ_ISA::quantize
