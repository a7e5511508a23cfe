// The values between two steps of a layer. A tensor would cost ten times as much to make.
#pragma once

#include <memory>

#include "cpu/huge_pages.h"
#include "cpu/kernel_table.h"

namespace tq::cpu {

class Buffer {
 public:
  Buffer(int64_t count, DType dtype)
      : bytes_(std::make_unique_for_overwrite<uint8_t[]>(count * size_of(dtype))) {
    prefer_huge_pages(bytes_.get(), count * size_of(dtype));
  }

  uint8_t* data() const { return bytes_.get(); }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
};

}  // namespace tq::cpu
