// Working memory that a calling thread keeps between calls, so that a call allocates nothing and
// faults in no fresh pages. The drivers work in batches of tokens to stay near kScratchBudget.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "cpu/layout.h"

namespace tq::cpu {

inline constexpr int64_t kScratchBudget = 32 << 20;

// The size of the fewest equal batches of `tokens` that fit the budget at `token_bytes` each.
inline int64_t batch_size(int64_t tokens, int64_t token_bytes) {
  const int64_t most = std::max<int64_t>(1, kScratchBudget / std::max<int64_t>(1, token_bytes));
  return ceil_div(tokens, ceil_div(tokens, most));
}

// At least `bytes`, aligned to a cache line, and valid until this thread asks again.
inline uint8_t* scratch(int64_t bytes) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local int64_t lines = 0;
  const int64_t needed = (bytes + sizeof(Line) - 1) / sizeof(Line);
  if (needed > lines) {
    memory.reset();
    lines = 0;
    memory.reset(new Line[needed]);
    lines = needed;
  }
  return reinterpret_cast<uint8_t*>(memory.get());
}

}  // namespace tq::cpu
