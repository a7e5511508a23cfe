// The kernels of the GGML formats.
#include "cpu/formats/iq4_nl.h"
#include "cpu/formats/iq4_xs.h"
#include "cpu/formats/mxfp4.h"
#include "cpu/formats/q2_k.h"
#include "cpu/formats/q3_k.h"
#include "cpu/formats/q4_0.h"
#include "cpu/formats/q4_1.h"
#include "cpu/formats/q4_k.h"
#include "cpu/formats/q5_0.h"
#include "cpu/formats/q5_1.h"
#include "cpu/formats/q5_k.h"
#include "cpu/formats/q6_k.h"
#include "cpu/formats/q8_0.h"
#include "cpu/linear/kernels/format_kernels.h"

namespace tq::TQ_ISA {

TQ_GGML_FORMATS(TQ_DEFINE_KERNELS)

}  // namespace tq::TQ_ISA
