// The sets of levels that a scaled weight is rounded to. A grid gives its ends, the level nearest
// to a value, and that level's code as the format stores it.
#pragma once

#include "cpu/quantize/kernels/lanes.h"

namespace tq::TQ_ISA::quantize {

// The integers from Low to High; the code of Low is 0.
template <int Low, int High>
struct IntegerGrid {
  static constexpr float kLow = Low, kHigh = High;

  static Floats nearest(Floats v) { return round(clamp(v, kLow, kHigh)); }
  static Ints code(Floats v) { return to_ints(nearest(v)) - Low; }
};

// The 16 levels of iq4_nl and iq4_xs, denser near zero.
struct Iq4Grid {
  static constexpr float kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr float kLow = kLevels[0], kHigh = kLevels[15];

  static Ints reaches(Floats v, int i) { return v > (kLevels[i - 1] + kLevels[i]) / 2; }

  static Floats nearest(Floats v) {
    Floats level = splat(kLow);
#pragma GCC unroll 15
    for (int i = 1; i < 16; ++i) level = reaches(v, i) ? splat(kLevels[i]) : level;
    return level;
  }

  static Ints code(Floats v) {
    Ints index{};
#pragma GCC unroll 15
    for (int i = 1; i < 16; ++i) index -= reaches(v, i);
    return index;
  }
};

// The elements of mxfp4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign in bit 3 of the code.
struct E2m1Grid {
  static Floats magnitude(Floats v) {
    const Floats a = min(abs(v), splat(6));
    return a < 2.0f ? round(a * 2.0f) * 0.5f : a < 4.0f ? round(a) : round(a * 0.5f) * 2.0f;
  }

  static Floats nearest(Floats v) { return with_sign_of(magnitude(v), v); }

  static Ints code(Floats v) {
    const Floats a = magnitude(v);
    return to_ints(min(min(a * 2.0f, a + 2.0f), a * 0.5f + 4.0f)) | ((v < -0.25f) & 8);
  }
};

}  // namespace tq::TQ_ISA::quantize
