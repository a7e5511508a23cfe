// The kernels of the GGML formats that have an encoder.
#include "cpu/linear/kernels/format_kernels.h"
#include "generated/cpu_formats.h"

namespace tq::TQ_ISA {

TQ_ENCODED_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
