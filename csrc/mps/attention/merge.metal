// Joins the results of the splits of the keys. A thread takes one value of one query.
#include "attention/softmax.h"

struct Merging {
  long splits, value_dim;
  long heads, head_stride;  // a head's rows come in runs of head_stride
  long sinks_type, out_type;
};

kernel void tq_merge(const device float* partials [[buffer(0)]],
                     const device uchar* sinks [[buffer(1)]], device uchar* out [[buffer(2)]],
                     device float* logsumexp [[buffer(3)]], constant Merging& job [[buffer(4)]],
                     uint3 position [[thread_position_in_grid]]) {
  const uint column = position.x, row = position.y, splits = uint(job.splits);
  if (column >= job.value_dim) return;
  const uint width = kPartialHeader + uint(job.value_dim);
  const device float* own = partials + row * job.splits * width;
  float maximum = -INFINITY, total = 0.0f, sum = 0.0f;
  for (uint s = 0; s < splits; ++s) maximum = max(maximum, own[s * width]);
  for (uint s = 0; s < splits; ++s) {
    const float weight = weight_of(own[s * width], usable(maximum));
    total = fma(weight, own[s * width + 1], total);
    sum = fma(weight, own[s * width + kPartialHeader + column], sum);
  }
  const uint head = row / uint(job.head_stride) % uint(job.heads);
  const Ending ending = end_softmax(maximum, total, sink_of(sinks, head, job.sinks_type));
  store_float(out, row * job.value_dim + column, job.out_type, sum * ending.factor);
  if (column == 0) logsumexp[row] = ending.logsumexp;
}
