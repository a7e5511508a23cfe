// Attention multiplies floats, so the int8 matrix extension adds nothing to NEON.
#pragma once

#include "cpu/attention/kernels/isa/neon.h"
