// Quantizes a matrix to canonical bytes, in independent tasks that any threads may share.
#pragma once

#include <optional>

#include "common/dtype.h"
#include "formats/formats.h"

namespace tq {

using BlockEncoder = void (*)(FormatId, const float* weights, int64_t blocks, uint8_t* data);

// A weight that is NaN or beyond the format's max_weight, and its index as if the tensor were
// contiguous.
struct BadWeight {
  int64_t index;
  float value;
};

// A tensor of at least one dimension; strides count elements.
struct WeightView {
  const void* data;
  DType dtype;
  int dims;
  const int64_t* sizes;
  const int64_t* strides;
};

class Quantizer {
 public:
  // The format must have an encoder.
  // data: (rows, format.row_bytes(in_features)); scales: (rows,), written for FPx only.
  Quantizer(const Format& format, BlockEncoder encoder, WeightView weight, uint8_t* data,
            float* scales);

  int64_t tasks() const;

  // Runs tasks [begin, end), stopping at the first bad weight.
  std::optional<BadWeight> run(int64_t begin, int64_t end) const;

 private:
  // Weights in a task: enough to fill 16 lanes with blocks of 256, and within the L1 cache.
  static constexpr int64_t kTaskWeights = 4096;

  // Tasks are whole rows for FPx. GGML blocks are independent, so those tasks ignore rows.
  int64_t task_rows() const { return kTaskWeights / (columns_ + 1) + 1; }
  void load(int64_t first, int64_t count, float* out) const;

  const Format& format_;
  BlockEncoder encoder_;
  WeightView weight_;
  uint8_t* data_;
  float* scales_;
  int64_t rows_ = 1, columns_;
};

}  // namespace tq
