// The encoder of the FPx formats.
#pragma once

#include "cpu/quantize/objective.h"
#include "formats/formats.h"

namespace tq {

// Writes the bit stream of `count` finite weights, whose largest magnitude is `largest`, and
// gives the row's scale.
float encode_fpx_row(const Format& format, const float* weights, int64_t count, float largest,
                     uint8_t* row);

// The scale with the least error by the objective's importance. It may clip the largest weights.
float fit_fpx_scale(const Format& format, const float* weights, const Objective& objective);

// Writes the bit stream at a given scale. The weights become their errors.
void encode_fpx_row(const Format& format, float* weights, const Objective& objective, float scale,
                    uint8_t* row);

}  // namespace tq
