// What the kernels that store keys and values share: where a row comes from, and where it goes.
#pragma once

#include "elements.h"

// With slots, the source is (tokens, heads, 1, row), and the target (blocks, heads, inner, row).
struct Writing {
  RowLayout source, target;
  long columns, source_type, target_type;
  long slots_type, capacity;
};

// -1 for a row that goes nowhere, as does one whose slot is out of range.
TQ_INLINE long target_offset(constant Writing& job, const device uchar* slots, uint row) {
  if (job.slots_type == kAbsent) return row_offset(job.target, row);
  const uint heads = uint(job.target.middle), block_size = uint(job.target.inner);
  const long slot = load_index(slots, row / heads, job.slots_type);
  if (slot < 0 || slot >= job.capacity) return -1;
  return uint(slot) / block_size * job.target.strides[0] + row % heads * job.target.strides[1] +
         uint(slot) % block_size * job.target.strides[2];
}
