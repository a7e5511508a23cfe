// The run-time choice of instruction set.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernel_table.h"

namespace tq::cpu {

struct Isa {
  const char* name;
  const KernelTable& kernels;
};

// Those that were built and that this CPU runs, best last.
std::span<const Isa> supported_isas();

// The one in use: the best, until `select_isa` names another.
const Isa& active_isa();

// Returns false, and changes nothing, if `name` is not supported.
bool select_isa(std::string_view name);

}  // namespace tq::cpu
