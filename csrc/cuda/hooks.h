// What torchqkern/_backends/cuda reaches through ctypes, for `check`, tests and tuning. None is
// public.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#define TQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace tq::cuda {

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

}  // namespace tq::cuda
