// Moves rows of keys or values between floats and their stored formats, and rotates them.
#pragma once

#include <vector>

#include "cpu/attention/kernel_table.h"
#include "cpu/threads.h"

namespace tq::cpu::attention {

// The rows of a tensor (..., row), numbered in row-major order.
struct StridedRows {
  struct Axis {
    int64_t size;
    int64_t stride;  // in bytes
  };

  uint8_t* data;
  const KvFormat* format;
  int dim;
  std::vector<Axis> axes;
  // If not null, the offsets along the first axis in place of its stride; -1 marks no row at all.
  const int64_t* first_offsets = nullptr;

  int64_t count() const;
  uint8_t* row(int64_t index) const;
};

// The format whose rows are plain numbers of this type.
void write_rows(const KernelTable& kernels, const Threads& threads, const StridedRows& source,
                const StridedRows& destination);

// out: (source.count(), source.dim). Each run of `hadamard_block` numbers is rotated on the way.
void read_rows(const KernelTable& kernels, const Threads& threads, const StridedRows& source,
               int hadamard_block, uint8_t* out, DType dtype);

}  // namespace tq::cpu::attention
