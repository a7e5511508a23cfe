// With many queries, every block of them would decode the same keys and values. Here that is done
// once. It also gathers a paged cache for the copy engine. Rows that no query sees are not written.
#include "cuda/attention/decode.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/chunks.cuh"

namespace tq::cuda::attention {
namespace {

struct Expanding {
  Problem p;
  Cache source, target;
  RowFormat format;
};

__device__ bool is_seen(const Problem& p, int sequence, int key) {
  int64_t queries = p.queries, keys = p.keys;
  if (p.is_paged()) {
    if (key == 0) check_sequence(p, sequence);
    queries = p.paging.query_starts(sequence + 1) - p.paging.query_starts(sequence);
    keys = p.paging.key_lengths(sequence);
  }
  const int64_t first = p.queries_are_last ? keys - queries : 0;
  return queries > 0 && key < keys && (!p.causal || key < first + queries) &&
         (!p.window || key > first - p.window);
}

// A thread for each run of 32 numbers.
template <DType T>
__global__ void expand_kernel(const __grid_constant__ Expanding e) {
  follow_earlier_kernels();
  const Problem& p = e.p;
  const unsigned runs = ceil_div(e.format.dim, kKvBlock), item = thread_item();
  const int run = item % runs, key = item / runs % p.keys, pair = item / runs / p.keys;
  const int head = pair % p.kv_heads, sequence = pair / p.kv_heads;
  if (sequence >= p.sequences || !is_seen(p, sequence, key)) return;
  int place = key;
  const int64_t page = find_page(p, sequence, place);
  uint8_t* target = e.target.row(sequence, head, key);
  decode_run(e.format, e.source.row(page, head, place), run, [&](int eight, const float (&n)[8]) {
    const int first = run * kKvBlock + 8 * eight;
    if (first >= e.format.dim) return;
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // A softcap would pass an infinite logit off as a result.
      constexpr float kBeyondFp16 = 65520;
      values.at[i] = T == DType::f16 && fabsf(n[i]) >= kBeyondFp16 ? __uint_as_float(~0u) : n[i];
    }
    store_eight<T>(target, first, values);
  });
}

}  // namespace

void expand(const Queue& queue, const Problem& p, const Cache& source, const Cache& target) {
  const Expanding e{p, source, target, RowFormat::of(source.format, source.dim)};
  // Below 2^32, since each takes at least 16 bytes of scratch memory.
  const Grid grid = early_grid_for_items(int64_t{p.sequences} * p.kv_heads * p.keys *
                                         ceil_div(source.dim, kKvBlock));
  if (p.dtype == DType::f32) return launch<expand_kernel<DType::f32>>(queue, grid, e);
  if (p.dtype == DType::f16) return launch<expand_kernel<DType::f16>>(queue, grid, e);
  launch<expand_kernel<DType::bf16>>(queue, grid, e);
}

}  // namespace tq::cuda::attention
