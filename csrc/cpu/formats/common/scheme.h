// How a format's small integers become weights. Kernels are written per scheme, not per format:
//
//   one group a block:  weight = scale * (code - offset) + minimum
//   several:            weight = scale * group_scale * (code - offset) - minimum * group_minimum
//
// `scale` and `minimum` are floats of the block; group scales and minimums are small integers, and
// not negative where there are minimums. With `has_float_groups`, group scales are floats instead.
#pragma once

#include <cstdint>

namespace tq::TQ_ISA {

// Activations are quantized to ±127, never -128, so that they can be negated.
inline constexpr int kMaxActivation = 127;

struct Scheme {
  int block = 32;
  int group = 32;
  int magnitude;   // the largest |code - offset|
  int offset = 0;  // codes are unsigned and below 128, unless `is_signed`
  bool is_signed = false;
  bool has_minimum = false;
  bool has_float_groups = false;

  // These follow from the above. A step is the four consecutive weights that share a 32-bit lane.
  int groups = block / group;
  int group_steps = group / 4;
  bool has_group_scales = groups > 1;
};

inline constexpr Scheme kSignedBytes{.magnitude = 128, .is_signed = true};

// What `look_up` takes: a byte for each 4-bit code.
struct ByteTable {
  int8_t bytes[16];
};

template <class Byte>
constexpr ByteTable table_of(Byte byte) {
  ByteTable table{};
  for (int code = 0; code < 16; ++code) table.bytes[code] = static_cast<int8_t>(byte(code));
  return table;
}

}  // namespace tq::TQ_ISA
