// Conversions of a stack of `matrices` weights, each (rows, columns), to and from layout.h's form.
#pragma once

#include <span>

#include "cpu/linear/multiplier.h"

namespace tq::cpu {

struct Stack {
  const Format& format;
  int64_t matrices;
  int64_t rows;
  int64_t columns;
};

// canonical: (matrices, rows, format.row_bytes(columns))
void pack(const Machine& machine, const Stack& stack, const uint8_t* canonical, uint8_t* packed);
void unpack(const Machine& machine, const Stack& stack, const uint8_t* packed, uint8_t* canonical);

// scales: (matrices, rows) for FPx, else null; out: (matrices, rows, columns)
void dequantize(const Machine& machine, const Stack& stack, const uint8_t* packed,
                const float* scales, void* out, DType dtype);

// out: (ids.size(), weight.columns), the dequantized rows with these ids, which are in range.
void look_up_rows(const Machine& machine, const Weight& weight, std::span<const int64_t> ids,
                  Rows out);

}  // namespace tq::cpu
