// Sorts choices by expert and cuts them into tiles, with no atomics and no word from the host.
//
// A simdgroup takes a bucket, and counts the choices in earlier ones to find its place in `order`.
// If that place is p, its tiles begin at p / tile size + bucket, which leaves room for every
// bucket's last, partial tile. A place that no tile needs gets one with no choices.
#include "moe/routing.h"

struct Routing {
  long choices, experts, ids_type, tile_size;
};

kernel void tq_route(const device uchar* ids [[buffer(0)]], device uint* order [[buffer(1)]],
                     device Tile* tiles [[buffer(2)]], constant Routing& job [[buffer(3)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint lane [[thread_index_in_simdgroup]]) {
  const uint bucket = group.y, choices = uint(job.choices), tile_size = uint(job.tile_size);
  uint earlier = 0, own = 0;
  for (uint choice = lane; choice < choices; choice += kLanes) {
    const uint found = bucket_of(load_index(ids, choice, job.ids_type), job.experts);
    earlier += uint(found < bucket);
    own += uint(found == bucket);
  }
  const uint first = simd_sum(earlier), end = first + simd_sum(own);

  uint place = first + simd_prefix_exclusive_sum(own);
  for (uint choice = lane; own > 0; choice += kLanes) {
    if (bucket_of(load_index(ids, choice, job.ids_type), job.experts) != bucket) continue;
    order[place++] = choice;
    --own;
  }

  for (uint i = lane; i <= end / tile_size - first / tile_size; i += kLanes) {
    device Tile* tile = tiles + first / tile_size + bucket + i;
    const uint begin = min(first + i * tile_size, end);
    tile->bucket = bucket;
    tile->first = begin;
    tile->count = min(end - begin, tile_size);
  }
}
