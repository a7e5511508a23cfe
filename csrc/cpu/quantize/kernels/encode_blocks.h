// The entry to the GGML encoders of one instruction set.
#pragma once

#include "cpu/quantize/objective.h"
#include "formats/formats.h"

namespace tq::TQ_ISA {

// Writes `blocks` blocks to `data`. The weights must be finite and within the format's range.
void encode_blocks(FormatId format, const float* weights, int64_t blocks, uint8_t* data);

void encode_weighted(FormatId format, const WeightedRows& rows);

}  // namespace tq::TQ_ISA
