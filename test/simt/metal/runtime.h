// What a shader that is compiled for the CPU calls; runtime.cpp puts it on the fibers of machine.h.
#pragma once

namespace simt {
constexpr int kSlotBytes = 16;
constexpr int kThreadgroupBytes = 32 << 10;  // the limit of every Apple GPU
}  // namespace simt

#pragma GCC visibility push(default)
extern "C" {

int simt_lane();
void* simt_threadgroup_memory();
void simt_require(bool condition, const char* fault);
void simt_barrier(int line);

// Waits for the whole simdgroup, and gives what its lanes passed, as an array.
const void* simt_exchange(const void* own, int bytes, int line);
void simt_multiply_accumulate(float* d, const float* a, const float* b, const float* c);

// Runs `body` for each thread, with its place in the grid. Gives a fault, or "".
typedef void SimtBody(void** buffers, const unsigned* group, unsigned index);
const char* simt_dispatch(SimtBody* body, void** buffers, const unsigned* groups, unsigned threads,
                          unsigned seed, int removed_line);
}
#pragma GCC visibility pop
