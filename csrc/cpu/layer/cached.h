// Appends to a KV cache and attends to it: in one call, what torchqkern/_kv/ does in a dozen.
#pragma once

#include "cpu/layer/halves.h"

namespace tq::cpu::attention {

// y has the queries' shape. Nothing is written until all is checked.
void append_and_attend(const Pass& pass, const Parts& parts, const CachePart& part, HeadSizes sizes,
                       const Heads& heads, void* y);

}  // namespace tq::cpu::attention
