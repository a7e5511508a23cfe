// Views of stored keys and values, for the bindings that read or write them.
#pragma once

#include "common/attention_checks.h"
#include "cuda/attention/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda::attention {

// A dimension of one entry may have any stride, and must not make the rows look misaligned.
inline int64_t step(const Tensor& t, int64_t dim) {
  return t.size(dim) > 1 ? byte_stride(t, dim) : 0;
}

inline Cache cache_of(Workspace& space, const KvRows& rows) {
  const Tensor t = space.dense_rows(rows.tensor);
  return {read(t), rows.format.id, rows.dim, step(t, 0), step(t, 1), step(t, 2)};
}

// A tensor's memory may be shared until it is asked for as mutable.
inline void unshare(const KvRows& cache) { write(cache.tensor); }

}  // namespace tq::cuda::attention
