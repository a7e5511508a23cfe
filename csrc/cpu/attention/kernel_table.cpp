#include "cpu/attention/kernel_table.h"

#include <stdexcept>
#include <string>

#include "cpu/isa.h"

#ifdef __x86_64__
#define TQ_ISAS(X) X(portable) X(avx2) X(avx512)
#elif defined(__aarch64__)
#define TQ_ISAS(X) X(portable) X(neon) X(i8mm)
#else
#define TQ_ISAS(X) X(portable)
#endif

#define TQ_DECLARE(isa)                                  \
  namespace tq::isa::attention {                         \
  extern const cpu::attention::KernelTable kKernelTable; \
  }
TQ_ISAS(TQ_DECLARE)

namespace tq::cpu::attention {

const KernelTable& active_kernels() {
  const std::string_view name = active_isa().name;
#define TQ_MATCH(isa) \
  if (name == #isa) return isa::attention::kKernelTable;
  TQ_ISAS(TQ_MATCH)
  throw std::logic_error("attention has no kernels for " + std::string(name));
}

}  // namespace tq::cpu::attention
