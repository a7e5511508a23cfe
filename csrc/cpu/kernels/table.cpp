// This instruction set's kernel table.
#include "cpu/kernel_table.h"
#include "cpu/kernels/convert.h"
#include "cpu/layer/kernels/convolution.h"
#include "cpu/layer/kernels/delta_rule.h"
#include "cpu/layer/kernels/dots.h"
#include "cpu/moe/kernels/gating.h"
#include "cpu/quantize/kernels/encode_blocks.h"

namespace tq::TQ_ISA {

#define TQ_DECLARE(name, ...) extern const cpu::FormatKernels name##_kernels;
TQ_CPU_FORMATS(TQ_DECLARE)
TQ_FPX_FORMATS(TQ_DECLARE)
#undef TQ_DECLARE

static const cpu::FormatKernels* find_format(FormatId id) {
  switch (id) {
#define TQ_CASE(name, ...) \
  case FormatId::name:     \
    return &name##_kernels;
    TQ_CPU_FORMATS(TQ_CASE)
    TQ_FPX_FORMATS(TQ_CASE)
#undef TQ_CASE
    default:
      return nullptr;
  }
}

extern constinit const cpu::KernelTable kKernelTable{
    .find_format = find_format,
    .to_floats = to_floats,
    .finish = finish,
    .apply_gating = apply_gating,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .add_scaled = add_scaled,
    .dot_rows = dot_rows,
    .encode_blocks = encode_blocks,
    .encode_weighted = encode_weighted,
};

}  // namespace tq::TQ_ISA
