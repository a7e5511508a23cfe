// What the two kernels of linear and of the experts share.
//
// A choice is a row of y: a token, or one of a token's experts. A matrix is its canonical rows,
// padded with zeros to a multiple of 16 rows and of 32 columns; x is padded to those columns too.
#pragma once

#include "formats/fpx.h"
#include "generated/formats.h"

typedef TQ_FORMAT Format;
typedef TQ_INPUT Input;

struct Product {
  long rows, units, row_bytes, matrix_bytes, has_scales;
  long choices, choices_per_input, x_stride;
  long experts, ids_type;                         // linear has one expert, and no ids
  long bias_type, bias_stride, y_type, y_stride;  // strides in elements
};

TQ_INLINE const device uchar* input_row(constant Product& job, const device uchar* x, uint choice) {
  return x + choice / uint(job.choices_per_input) * job.x_stride;
}

TQ_INLINE float finished(constant Product& job, const device float* scales,
                         const device uchar* biases, uint expert, uint row, float sum) {
  if (job.has_scales) sum *= scales[expert * job.rows + row];
  if (job.bias_type == kAbsent) return sum;
  return sum + load_float(biases, expert * job.bias_stride + row, job.bias_type);
}

TQ_INLINE void store_result(constant Product& job, device uchar* y, uint choice, uint row,
                            float value) {
  store_float(y, choice * job.y_stride + row, job.y_type, value);
}
