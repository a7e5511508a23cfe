// The kernels of the FPx formats.
#include "cpu/kernels/format_kernels.h"
#include "cpu/kernels/formats/fpx.h"

namespace tq::TQ_ISA {

TQ_FPX_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
