// The encoder of the FPx formats.
#pragma once

#include "formats/formats.h"

namespace tq {

// Writes the bit stream of `count` finite weights, whose largest magnitude is `largest`, and
// gives the row's scale.
float encode_fpx_row(const Format& format, const float* weights, int64_t count, float largest,
                     uint8_t* row);

}  // namespace tq
