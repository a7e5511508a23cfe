// Writing rows into a cache, reading them back, and their Hadamard rotation.
#include "cuda/attention/decode.cuh"
#include "cuda/attention/encode.cuh"
#include "cuda/attention/exchange.cuh"
#include "cuda/attention/ops.h"
#include "cuda/launch.cuh"

namespace tq::cuda::attention {
namespace {

constexpr DType dtype_of(const StridedRows& rows) {
  return RowFormat::of(rows.format, rows.dim).dtype;
}

struct Writing {
  StridedRows source, destination;
  DType source_dtype;
  RowFormat format;
  int64_t count;
  // For a pool. `destination` then has its format alone.
  Indices slots;
  Cache pool;
  int heads, page_size;
  int64_t pages;
  Encoding encoding;

  // Null for a token that is skipped.
  __device__ uint8_t* target(int64_t row) const {
    if (!slots) return destination.row(row);
    const int64_t slot = slots(row / heads);
    if (!is_stored(slot, pages * page_size)) return nullptr;
    return pool.row(slot / page_size, row % heads, slot % page_size);
  }
};

// Eight threads for each run of 32 numbers, in both kernels.
struct Run {
  int64_t row;
  int index;

  __device__ explicit Run(int dim) {
    const int runs = ceil_div(dim, kKvBlock);
    row = thread_item() / kBlockLanes / runs;
    index = thread_item() / kBlockLanes - row * runs;
  }
};

__global__ void write_floats_kernel(const __grid_constant__ Writing w) {
  follow_earlier_kernels();
  const Run run(w.format.dim);
  uint8_t* target = run.row < w.count ? w.target(run.row) : nullptr;
  if (!target) return;
  const uint8_t* source = w.source.row(run.row);
  const DType dtype = w.format.dtype;
#pragma unroll
  for (int done = 0; done < kKvBlock; done += kBlockLanes) {
    const int i = run.index * kKvBlock + done + threadIdx.x % kBlockLanes;
    if (i >= w.format.dim) break;
    store_float(target, dtype, i, storable(load_float(source, w.source_dtype, i), dtype));
  }
}

template <bool HasTable>
__global__ void write_blocks_kernel(const __grid_constant__ Writing w) {
  follow_earlier_kernels();
  const Run run(w.format.dim);
  const uint8_t* source = w.source.row(min(run.row, w.count - 1));
  const auto number = [&](int i) {
    return load_float(source, w.source_dtype,
                      run.index * kKvBlock + threadIdx.x % kBlockLanes * 4 + i);
  };
  const BlockEncoder<HasTable> encoder(w.format, w.encoding,
                                       {number(0), number(1), number(2), number(3)});
  uint8_t* target = run.row < w.count ? w.target(run.row) : nullptr;
  encoder.write(target ? target + run.index * w.format.run_bytes : nullptr);
}

void write(const Queue& queue, Writing w) {
  w.source_dtype = dtype_of(w.source);
  w.format = RowFormat::of(w.destination.format, w.destination.dim);
  w.count = w.source.count();
  w.encoding = Encoding::of(w.destination.format);
  const Grid grid = early_grid_for_items(w.count * ceil_div(w.format.dim, kKvBlock) * kBlockLanes);
  if (!w.format.is_quantized) return launch<write_floats_kernel>(queue, grid, w);
  if (w.format.has_table) return launch<write_blocks_kernel<true>>(queue, grid, w);
  launch<write_blocks_kernel<false>>(queue, grid, w);
}

struct Reading {
  StridedRows source;
  RowFormat format;
  int64_t count;
  void* out;
  DType dtype;
  int block = 0;  // of the Hadamard matrix
};

// A thread for each run of 32 numbers.
__global__ void read_kernel(const __grid_constant__ Reading r) {
  follow_earlier_kernels();
  const int runs = ceil_div(r.format.dim, kKvBlock), run = thread_item() % runs;
  const int64_t row = thread_item() / runs;
  if (row >= r.count) return;
  decode_run(r.format, r.source.row(row), run, [&](int eight, const float (&numbers)[8]) {
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      store_two(r.out, r.dtype, row, run * kKvBlock + 8 * eight + i, r.format.dim,
                {numbers[i], numbers[i + 1]});
  });
}

constexpr int kHadamardThreads = 512;  // the largest power of two in a head
static_assert(2 * kHadamardThreads > kMaxHeadDim);

// A thread for each number.
__global__ void __launch_bounds__(kHadamardThreads)
    hadamard_kernel(const __grid_constant__ Reading r) {
  follow_earlier_kernels();
  const int64_t row = thread_item() / r.format.dim;
  float value =
      row < r.count ? load_float(r.source.row(row), r.dtype, thread_item() % r.format.dim) : 0;
  value = Exchange().rotated(value, r.block);
  if (row < r.count) store_float(r.out, r.dtype, thread_item(), value);
}

}  // namespace

void StridedRows::add_axis(int64_t size, int64_t stride) {
  if (size == 1) return;
  if (axes > 0 && strides[axes - 1] == size * stride) {
    sizes[axes - 1] *= size;
    strides[axes - 1] = stride;
    return;
  }
  if (axes == kMaxAxes) {
    throw std::runtime_error("on CUDA, rows may be strided over at most " +
                             std::to_string(kMaxAxes) + " dimensions; make the tensor contiguous");
  }
  sizes[axes] = size;
  strides[axes++] = stride;
}

int64_t StridedRows::count() const {
  int64_t rows = 1;
  for (int i = 0; i < axes; ++i) rows *= sizes[i];
  return rows;
}

void write_rows(const Queue& queue, const StridedRows& source, const StridedRows& destination) {
  write(queue, {source, destination});
}

void write_slots(const Queue& queue, const StridedRows& source, int heads, const Indices& slots,
                 const Cache& pool, int page_size, int64_t pages) {
  const StridedRows destination{nullptr, pool.format, pool.dim};
  write(queue, {.source = source,
                .destination = destination,
                .slots = slots,
                .pool = pool,
                .heads = heads,
                .page_size = page_size,
                .pages = pages});
}

void read_rows(const Queue& queue, const StridedRows& source, DType dtype, void* out) {
  const Reading r{source, RowFormat::of(source.format, source.dim), source.count(), out, dtype};
  launch<read_kernel>(queue, early_grid_for_items(r.count * ceil_div(source.dim, kKvBlock)), r);
}

void hadamard(const Queue& queue, const StridedRows& source, int block, void* out) {
  const Reading r{source,           RowFormat::of(source.format, source.dim),
                  source.count(),   out,
                  dtype_of(source), block};
  const int threads = std::max(block, 256);
  launch<hadamard_kernel>(queue,
                          {.blocks = ceil_div(r.count * source.dim, threads),
                           .threads = threads,
                           .shared_bytes = Exchange::shared_bytes(threads),
                           .starts_early = true},
                          r);
}

}  // namespace tq::cuda::attention
