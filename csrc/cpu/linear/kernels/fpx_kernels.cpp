// The kernels of the FPx formats.
#include "cpu/formats/fpx.h"
#include "cpu/linear/kernels/format_kernels.h"

namespace tq::TQ_ISA {

TQ_FPX_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
