// Every weight format, by its name in capitals; FPx is Fpx<exponent bits, mantissa bits>.
#pragma once

#include "formats/blocks256.h"
#include "formats/blocks32.h"
#include "formats/fpx.h"
