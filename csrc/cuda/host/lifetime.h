// Host memory that a stream or a graph uses after the call that queued the work has returned.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "cuda/device.h"

namespace tq::cuda {

// At least `size` pinned bytes. Calls on one stream, or on one stream of one graph, run in order,
// so they get the same memory, and a model's layers need no more of it than one does.
// After its last use it is kept for reuse, as torch keeps its own: unpinning waits for the device.
std::shared_ptr<char> pinned_for(const Queue& queue, int64_t size);

// Calls `enqueue`, with no other thread's call in between its steps. Then holds `object` until
// the stream has done that work or, in a capture, until the graph and its copies are gone.
void keep_while_queued(const Queue& queue, std::shared_ptr<void> object,
                       const std::function<void()>& enqueue);

// From its return on, such objects are no longer destroyed. A thread that asks for Python's lock
// while Python exits is ended, and would abort the process.
void stop_releasing();

}  // namespace tq::cuda
