#include "cpu/attention/kv_rows.h"

#include <cfloat>
#include <cstring>

#include "cpu/linear/layout.h"

namespace tq::cpu::attention {
namespace {

// The encoders take a block in each lane, so a task gathers several rows for them.
constexpr int kTaskFloats = 1024;
constexpr double kCastWork = 2, kQuantizeWork = 16;  // for each number
static_assert(kTaskFloats >= kMaxHeadDim);

// Calls task(first, end) over the rows.
template <class Task>
void for_each_run(const Threads& threads, const StridedRows& rows, double work, const Task& task) {
  const int64_t count = rows.count(), run = kTaskFloats / rows.dim;
  for_each_task(threads, ceil_div(count, run), work * count * rows.dim,
                [&](int64_t i) { task(i * run, std::min((i + 1) * run, count)); });
}

// The largest magnitude that is not stored as infinity, or clipped.
float limit_of(const KvFormat& format) {
  if (format.is_quantized) return format_of(format.blocks).max_weight;
  if (format.dtype == DType::f32) return FLT_MAX;
  return format.dtype == DType::f16 ? 0x1.ffdffep15f : 0x1.fefffep127f;
}

}  // namespace

int64_t StridedRows::count() const {
  int64_t rows = 1;
  for (const Axis& axis : axes) rows *= axis.size;
  return rows;
}

uint8_t* StridedRows::row(int64_t index) const {
  if (axes.empty()) return data;
  int64_t offset = 0;
  for (size_t i = axes.size() - 1; i > 0; --i) {
    offset += index % axes[i].size * axes[i].stride;
    index /= axes[i].size;
  }
  if (!first_offsets) return data + offset + index * axes[0].stride;
  return first_offsets[index] < 0 ? nullptr : data + offset + first_offsets[index];
}

void write_rows(const KernelTable& kernels, const Threads& threads, const StridedRows& source,
                const StridedRows& destination) {
  const KvFormat& format = *destination.format;
  const int dim = source.dim, row_bytes = dim * format.block_bytes / kKvBlock;
  const float limit = limit_of(format);
  const double work = format.is_quantized ? kQuantizeWork : kCastWork;
  for_each_run(threads, source, work, [&](int64_t first, int64_t end) {
    float floats[kTaskFloats + kKvBlock];
    uint8_t encoded[kTaskFloats * sizeof(float)];
    const int rows = end - first;
    for (int r = 0; r < rows; ++r) {
      kernels.read_row(source.format->id, source.row(first + r), dim, floats + r * dim);
    }
    kernels.encode(format, floats, rows * dim, limit, encoded);
    for (int r = 0; r < rows; ++r) {
      if (uint8_t* row = destination.row(first + r)) {
        std::memcpy(row, encoded + r * row_bytes, row_bytes);
      }
    }
  });
}

void read_rows(const KernelTable& kernels, const Threads& threads, const StridedRows& source,
               int hadamard_block, uint8_t* out, DType dtype) {
  const int dim = source.dim;
  for_each_run(threads, source, kCastWork, [&](int64_t first, int64_t end) {
    alignas(64) float floats[kMaxHeadDim];
    for (int64_t r = first; r < end; ++r) {
      kernels.read_row(source.format->id, source.row(r), dim, floats);
      if (hadamard_block > 1) kernels.hadamard(floats, dim, hadamard_block);
      kernels.write_floats(floats, dim, dtype, out + r * dim * size_of(dtype));
    }
  });
}

}  // namespace tq::cpu::attention
