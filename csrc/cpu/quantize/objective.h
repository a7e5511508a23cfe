// What a weighted encoder minimizes, and the rows that it is given.
#pragma once

#include <cstdint>

namespace tq {

// Columns are rounded one after another. Column i leaves the error e[i], and e[i] * feedback[i][j]
// is then taken from each later column j. The cost is the sum of importance[i] * e[i]^2.
struct Objective {
  const float* importance;  // (columns,), positive
  const float* feedback;    // (columns, columns), of which the part above the diagonal; or null
  const int64_t* order;     // (columns,): where each is stored, with groups kept whole; or null
  int64_t columns;
};

// With feedback or an order, a GGML row is one block.
struct WeightedRows {
  Objective objective;
  int64_t count;
  float* weights;  // (count, columns), finite and within the format's range; they become the errors
  uint8_t* data;   // (count, bytes a row)
};

}  // namespace tq
