// Stands in for torch's header of this name. It keeps the text and the number of the last report.
#pragma once

#include <metal_stdlib>

namespace c10 {
namespace metal {
struct ErrorMessages {
  long number;
  char text[248];
};
}  // namespace metal
}  // namespace c10

#define TORCH_REPORT_ERROR(errors, literal, value)                                  \
  do {                                                                              \
    for (uint at = 0; at < sizeof(literal); ++at) (errors)->text[at] = literal[at]; \
    (errors)->number = (value);                                                     \
  } while (false)
