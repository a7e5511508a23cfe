#include "cpu/isa.h"

#include <atomic>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#define TQ_DECLARE_ISA(isa)                   \
  namespace tq::isa {                         \
  extern const cpu::KernelTable kKernelTable; \
  }

TQ_DECLARE_ISA(portable)
TQ_DECLARE_ISA(avx2)
TQ_DECLARE_ISA(avx512)
TQ_DECLARE_ISA(neon)
TQ_DECLARE_ISA(i8mm)

namespace tq::cpu {
namespace {

#if defined(__aarch64__) && defined(__APPLE__)
bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
bool has_dot_product() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_int8_matrices() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__aarch64__)
// Linux's HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
bool has_dot_product() { return getauxval(AT_HWCAP) & 1 << 20; }
bool has_int8_matrices() { return getauxval(AT_HWCAP2) & 1 << 13; }
#endif

// The features asked for here are those that tools/cpu_isas.py lets the compiler use.
std::vector<Isa> detect() {
  std::vector<Isa> isas{{"portable", portable::kKernelTable}};
#ifdef __x86_64__
#define TQ_HAS __builtin_cpu_supports
  __builtin_cpu_init();
  if (!(TQ_HAS("avx2") && TQ_HAS("fma") && TQ_HAS("f16c"))) return isas;
  isas.push_back({"avx2", avx2::kKernelTable});
  if (TQ_HAS("avx512f") && TQ_HAS("avx512bw") && TQ_HAS("avx512dq") && TQ_HAS("avx512vl") &&
      TQ_HAS("avx512vnni")) {
    isas.push_back({"avx512", avx512::kKernelTable});
  }
#undef TQ_HAS
#elif defined(__aarch64__)
  if (!has_dot_product()) return isas;
  isas.push_back({"neon", neon::kKernelTable});
  if (has_int8_matrices()) isas.push_back({"i8mm", i8mm::kKernelTable});
#endif
  return isas;
}

std::atomic<const Isa*>& active() {
  static std::atomic<const Isa*> isa{&supported_isas().back()};
  return isa;
}

}  // namespace

const FormatKernels& KernelTable::format(FormatId id) const {
  if (const FormatKernels* found = find_format(id)) return *found;
  throw std::runtime_error(
      std::string(format_of(id).name) +
      " has no kernels for cpu; torchqkern.info() lists the devices of each format");
}

std::span<const Isa> supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& active_isa() { return *active().load(); }

bool select_isa(std::string_view name) {
  for (const Isa& isa : supported_isas()) {
    if (name == isa.name) {
      active() = &isa;
      return true;
    }
  }
  return false;
}

}  // namespace tq::cpu

// For ctypes.
#pragma GCC visibility push(default)
extern "C" {

const char* tq_cpu_isas() {
  static const std::string names = [] {
    std::string text;
    for (const auto& isa : tq::cpu::supported_isas()) {
      text.append(text.empty() ? "" : " ").append(isa.name);
    }
    return text;
  }();
  return names.c_str();
}

const char* tq_cpu_isa() { return tq::cpu::active_isa().name; }

int tq_set_cpu_isa(const char* name) { return name && tq::cpu::select_isa(name) ? 0 : 1; }
}
#pragma GCC visibility pop
