// The kernels of the GGML formats.
#include "cpu/kernels/format_kernels.h"
#include "cpu/kernels/formats/iq4_nl.h"
#include "cpu/kernels/formats/iq4_xs.h"
#include "cpu/kernels/formats/mxfp4.h"
#include "cpu/kernels/formats/q2_k.h"
#include "cpu/kernels/formats/q3_k.h"
#include "cpu/kernels/formats/q4_0.h"
#include "cpu/kernels/formats/q4_1.h"
#include "cpu/kernels/formats/q4_k.h"
#include "cpu/kernels/formats/q5_0.h"
#include "cpu/kernels/formats/q5_1.h"
#include "cpu/kernels/formats/q5_k.h"
#include "cpu/kernels/formats/q6_k.h"
#include "cpu/kernels/formats/q8_0.h"

namespace tq::TQ_ISA {

TQ_GGML_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
