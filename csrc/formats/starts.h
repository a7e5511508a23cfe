// Where search.h starts from for one format. `Encoder` in torchqkern/_formats/ says what they mean.
#pragma once

namespace tq {

// Evenly spaced numbers.
struct Sweep {
  float first, spacing;
  int points;
};

struct Starts {
  Sweep below, above, insets;
};

}  // namespace tq
