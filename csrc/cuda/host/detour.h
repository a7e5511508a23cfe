// A stream's detour through the host: inputs are copied to pinned memory, a callback computes
// there, and the result is copied back. The caller does not wait, and a graph can hold it all.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cuda/device.h"

namespace tq::cuda {

struct DeviceBytes {
  const void* data;
  int64_t size;
};

// Runs on a thread of the driver, once for each time that the stream or a graph comes by, so it
// must not call CUDA, nor wait for a thread that may be doing so, as one that holds Python's lock
// may. If it throws, the message is printed, and the device fails an assertion.
// It is destroyed after its last run, on a thread that may do either.
using HostWork = std::function<void(void* result)>;

// `prepare` is called at once, with the places where the inputs' copies will be.
using PrepareHostWork = std::function<HostWork(std::span<void* const> inputs)>;

void take_detour(const Queue& queue, std::span<const DeviceBytes> inputs, void* result,
                 int64_t result_size, const PrepareHostWork& prepare);

}  // namespace tq::cuda
