// Between GGML's blocks and packed tiles, for any of its formats.
#pragma once

#include "cuda/linear/weight.h"

namespace tq::cuda::ggml {

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed);
void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data);

}  // namespace tq::cuda::ggml
