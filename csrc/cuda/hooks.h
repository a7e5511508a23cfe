// What torchqkern/_cuda.py reaches through ctypes, for `check`, tests and tuning. None is public.
#pragma once

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "cuda/fpx/plan.h"

#define TQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace tq::cuda {

// The plan that this thread's matmuls must use in place of the planner's.
std::optional<fpx::Plan>& forced_plan();

// What `f` writes to its stream, or "!" and the message of its exception, which must not cross
// into ctypes. The text lasts until the thread's next call.
template <class F>
const char* answer(F f) {
  thread_local std::string text;
  try {
    std::ostringstream out;
    f(out);
    text = out.str();
  } catch (const std::exception& error) {
    text = std::string("!") + error.what();
  }
  return text.c_str();
}

inline fpx::WeightShape shape_of(const char* format_name, int rows, int columns) {
  for (const Format& format : kFormats) {
    if (format.is_fpx() && format.name == format_name) return {format, 1, rows, columns};
  }
  throw std::runtime_error(std::string(format_name) + " is no FPx format");
}

}  // namespace tq::cuda
