// Device memory for what one operation passes from kernel to kernel.
#pragma once

#include <cstdint>

namespace tq::cuda {

// Of packed weights and of scratch memory.
inline constexpr int kAlignment = 16;

class Scratch {
 public:
  // Uninitialized. It serves the kernels that are queued before release().
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(
        allocate((count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment));
  }
  virtual void release() = 0;
  // About the most bytes that an operation should hold at once.
  virtual int64_t budget() const = 0;

 protected:
  ~Scratch() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace tq::cuda
