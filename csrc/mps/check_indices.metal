// Reports each index outside [first, end), with TQ_RULE, to torch. That raises at its next sync.
#include <c10/metal/error.h>

#include "elements.h"

struct Bounds {
  long count, type, first, end;
};

kernel void tq_check_indices(const device uchar* indices [[buffer(0)]],
                             constant Bounds& job [[buffer(1)]],
                             device c10::metal::ErrorMessages* errors [[buffer(2)]],
                             uint3 position [[thread_position_in_grid]]) {
  if (position.x >= job.count) return;
  const long index = load_index(indices, position.x, job.type);
  if (index < job.first || index >= job.end) TORCH_REPORT_ERROR(errors, TQ_RULE, index);
}
