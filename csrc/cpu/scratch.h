// Working memory that a thread keeps between calls, so that a call allocates nothing and faults in
// no fresh pages. The drivers work in batches of tokens to keep it bounded.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "cpu/huge_pages.h"
#include "cpu/linear/layout.h"

namespace tq::cpu {

inline constexpr int64_t kBatchBytes = 32 << 20;

// Calls run(start, count) for the fewest equal batches of `tokens` that fit at `token_bytes` each.
template <class Run>
void for_each_batch(int64_t tokens, int64_t token_bytes, const Run& run) {
  if (tokens == 0) return;
  const int64_t most = std::max<int64_t>(1, kBatchBytes / std::max<int64_t>(1, token_bytes));
  const int64_t size = ceil_div(tokens, ceil_div(tokens, most));
  for (int64_t start = 0; start < tokens; start += size) run(start, std::min(size, tokens - start));
}

// This thread's own T, uninitialized, for what a task needs and a small stack cannot hold. Each use
// has a type of its own, so that no two share memory.
template <class T>
T& thread_buffer() {
  thread_local const std::unique_ptr<T> buffer(new T);
  return *buffer;
}

// Lays out a few buffers, each on its own cache lines. `allocate` sets their pointers, which hold
// until this thread allocates another plan.
class ScratchPlan {
 public:
  template <class T>
  void add(T** pointer, int64_t bytes) {
    const auto set = [](void* pointer, void* memory) {
      *static_cast<T**>(pointer) = static_cast<T*>(memory);
    };
    buffers_.at(count_++) = {pointer, set, lines_};
    lines_ += ceil_div(bytes, sizeof(Line));
  }

  void allocate() const {
    thread_local std::unique_ptr<Line[]> memory;
    thread_local int64_t held = 0;
    if (lines_ > held) {
      memory.reset();
      held = 0;
      memory.reset(new Line[lines_]);
      held = lines_;
      prefer_huge_pages(memory.get(), held * sizeof(Line));
    }
    for (int i = 0; i < count_; ++i) {
      buffers_[i].set(buffers_[i].pointer, memory.get() + buffers_[i].first_line);
    }
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  struct Buffer {
    void* pointer;
    void (*set)(void* pointer, void* memory);
    int64_t first_line;
  };

  std::array<Buffer, 8> buffers_;
  int count_ = 0;
  int64_t lines_ = 0;
};

}  // namespace tq::cpu
