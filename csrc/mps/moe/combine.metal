// The sum of each token's experts, by the router's weights. The weight of an id of -1 is not read.
#include "elements.h"

struct Combining {
  long columns, top_k;
  long ids_type, weights_type, y_type;
};

// outputs: (tokens, top_k, columns); y: (tokens, columns)
kernel void tq_combine(const device float* outputs [[buffer(0)]],
                       const device uchar* ids [[buffer(1)]],
                       const device uchar* weights [[buffer(2)]], device uchar* y [[buffer(3)]],
                       constant Combining& job [[buffer(4)]],
                       uint3 position [[thread_position_in_grid]]) {
  const uint column = position.x, token = position.y;
  if (column >= job.columns) return;
  float sum = 0.0f;
  for (long choice = token * job.top_k; choice < (token + 1) * job.top_k; ++choice) {
    if (load_index(ids, choice, job.ids_type) == -1) continue;
    sum = fma(load_float(weights, choice, job.weights_type), outputs[choice * job.columns + column],
              sum);
  }
  store_float(y, token * job.columns + column, job.y_type, sum);
}
