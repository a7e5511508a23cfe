// Reports to torch, as check_indices.metal does, a sequence of paged attention that breaks
// TQ_LENGTHS_RULE, or a block that it sees and that breaks TQ_BLOCKS_RULE. A simdgroup takes a
// sequence.
#include <c10/metal/error.h>

#include "elements.h"

struct Paging {
  long sequences, tokens, capacity, window, block_size, blocks;
  long table_type, starts_type, lengths_type, table_strides[2];
};

kernel void tq_check_paging(const device uchar* table [[buffer(0)]],
                            const device uchar* starts [[buffer(1)]],
                            const device uchar* lengths [[buffer(2)]],
                            constant Paging& job [[buffer(3)]],
                            device c10::metal::ErrorMessages* errors [[buffer(4)]],
                            uint3 group [[threadgroup_position_in_grid]],
                            uint lane [[thread_index_in_simdgroup]]) {
  const long n = group.x, length = load_index(lengths, n, job.lengths_type);
  const long start = load_index(starts, n, job.starts_type),
             end = load_index(starts, n + 1, job.starts_type);
  const bool rises = start >= 0 && start <= end && end <= job.tokens && (n > 0 || start == 0) &&
                     (n + 1 < job.sequences || end == job.tokens);
  if (!rises || length < end - start || length > job.capacity) {
    if (lane == 0) TORCH_REPORT_ERROR(errors, TQ_LENGTHS_RULE, n);
    return;
  }
  if (start == end) return;
  const long oldest = length - (end - start) + 1 - job.window;
  const long first = job.window > 0 && oldest > 0 ? oldest / job.block_size : 0;
  for (long i = first + lane; i * job.block_size < length; i += kLanes) {
    const long block =
        load_index(table, n * job.table_strides[0] + i * job.table_strides[1], job.table_type);
    if (block < 0 || block >= job.blocks) TORCH_REPORT_ERROR(errors, TQ_BLOCKS_RULE, block);
  }
}
