// This instruction set's kernel table.
#include "cpu/kernel_table.h"
#include "cpu/kernels/convert.h"
#include "cpu/layer/kernels/dots.h"
#include "cpu/moe/kernels/gating.h"
#include "cpu/quantize/kernels/encode_blocks.h"

namespace tq::TQ_ISA {

#define TQ_DECLARE(name, ...) extern const cpu::FormatKernels name##_kernels;
TQ_GGML_FORMATS(TQ_DECLARE)
TQ_FPX_FORMATS(TQ_DECLARE)
#undef TQ_DECLARE

static const cpu::FormatKernels& kernels_of(FormatId id) {
#define TQ_ADDRESS(name, ...) &name##_kernels,
  static constexpr const cpu::FormatKernels* kRows[] = {TQ_GGML_FORMATS(TQ_ADDRESS)
                                                            TQ_FPX_FORMATS(TQ_ADDRESS)};
#undef TQ_ADDRESS
  return *kRows[static_cast<int>(id)];
}

extern constinit const cpu::KernelTable kKernelTable{
    .format = kernels_of,
    .to_floats = to_floats,
    .finish = finish,
    .apply_gating = apply_gating,
    .add_scaled = add_scaled,
    .dot_rows = dot_rows,
    .encode_blocks = encode_blocks,
};

}  // namespace tq::TQ_ISA
