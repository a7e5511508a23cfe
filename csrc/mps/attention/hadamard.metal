// Multiplies each run of TQ_BLOCK numbers by the orthonormal Hadamard matrix.
//
// A simdgroup takes a run, or 32 numbers if runs are shorter. Butterflies between numbers less than
// 32 apart are shuffles, and the rest stay within a lane.
#include "elements.h"

constant constexpr uint kBlock = TQ_BLOCK;
constant constexpr uint kOwn = (kBlock + kLanes - 1) / kLanes;

struct Rotation {
  long count, type;
};

kernel void tq_hadamard(const device uchar* x [[buffer(0)]], device uchar* y [[buffer(1)]],
                        constant Rotation& job [[buffer(2)]],
                        uint3 group [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  const long first = (long(group.y) * TQ_SIMDGROUPS + simdgroup) * (kOwn * kLanes) + lane;
  const bool is_inside = first < job.count;
  float own[kOwn];
  TQ_UNROLL for (uint i = 0; i < kOwn; ++i) {
    own[i] = is_inside ? load_float(x, first + i * kLanes, job.type) / sqrt(float(kBlock)) : 0.0f;
    TQ_UNROLL for (uint apart = 1; apart < kBlock / kOwn; apart *= 2) {
      const float other = simd_shuffle_xor(own[i], ushort(apart));
      own[i] = (lane & apart) != 0 ? other - own[i] : other + own[i];
    }
  }
  TQ_UNROLL for (uint apart = 1; apart < kOwn; apart *= 2) {
    TQ_UNROLL for (uint i = 0; i < kOwn; ++i) {
      if ((i & apart) != 0) continue;
      const float a = own[i], b = own[i | apart];
      own[i] = a + b;
      own[i | apart] = a - b;
    }
  }
  TQ_UNROLL for (uint i = 0; i < kOwn; ++i) {
    if (is_inside) store_float(y, first + i * kLanes, job.type, own[i]);
  }
}
