// NEON with the dot-product extension: sdot does a whole step.
#pragma once

#include "cpu/kernels/isa/arm.h"

namespace tq::neon {

// Four weight vectors by three tokens, each with a run and a sum.
inline constexpr int kInt8TileTokens = 3;

template <Scheme S>
struct Dot : SignedDot<S, false> {};

struct Int8Matrices {};

}  // namespace tq::neon
