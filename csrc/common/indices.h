// A tensor of int32 or int64, of rank 1 or 2, or none.
#pragma once

#include <cstdint>

namespace tq {

struct Indices {
  const void* data = nullptr;
  bool is_wide = false;
  int64_t strides[2] = {1, 1};

  constexpr explicit operator bool() const { return data != nullptr; }

  constexpr int64_t operator()(int64_t i, int64_t j = 0) const {
    const int64_t offset = i * strides[0] + j * strides[1];
    return is_wide ? static_cast<const int64_t*>(data)[offset]
                   : static_cast<const int32_t*>(data)[offset];
  }

  Indices from(int64_t i) const {
    return {static_cast<const char*>(data) + i * strides[0] * (is_wide ? 8 : 4),
            is_wide,
            {strides[0], strides[1]}};
  }
};

}  // namespace tq
