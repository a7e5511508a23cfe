// How choices are grouped by expert.
#pragma once

#include "elements.h"

// An expert's bucket is its id. Two more follow: for -1, and for every id that is out of range.
TQ_INLINE uint bucket_of(long id, long experts) {
  return uint(id == -1 ? experts : id < 0 || id >= experts ? experts + 1 : id);
}

// The result of a choice in one of those two.
TQ_INLINE float result_without_expert(uint bucket, long experts) {
  return bucket == experts ? 0.0f : NAN;
}

// The choices order[first, first + count) all go to `bucket`.
struct Tile {
  uint bucket, first, count;
};
