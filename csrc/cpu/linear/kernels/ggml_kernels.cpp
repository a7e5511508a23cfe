// The kernels of the GGML formats.
#include "cpu/linear/kernels/format_kernels.h"
#include "generated/cpu_formats.h"

namespace tq::TQ_ISA {

TQ_CPU_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
