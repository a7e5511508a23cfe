// The CPU bindings of kv_write, kv_write_slots, kv_read and hadamard.
#include <torch/csrc/stable/library.h>

#include "cpu/attention/binding.h"

namespace tq::cpu::attention {
namespace {

void write(const Tensor& rows, const StridedRows& destination) {
  const Tensor source = with_dense_rows(rows);
  const KvFormat& format = float_format(parse_dtype(rows.scalar_type(), "rows"));
  write_rows(active_kernels(), torch_machine().threads, rows_of(source, format, destination.dim),
             destination);
}

Tensor read(const Tensor& stored, const KvFormat& format, int dim, int block, ScalarType type) {
  const DType dtype = parse_dtype(type, "dtype");
  const Tensor source = with_dense_rows(stored);
  const Tensor out = allocate(with_tail(stored.sizes(), 1, {dim}), type);
  read_rows(active_kernels(), torch_machine().threads, rows_of(source, format, dim), block,
            static_cast<uint8_t*>(out.mutable_data_ptr()), dtype);
  return out;
}

// `t`'s memory may be shared until it is written, so this asks for it as mutable.
StridedRows writable_rows_of(const Tensor& t, const KvFormat& format, int dim) {
  StridedRows rows = rows_of(t, format, dim);
  rows.data = static_cast<uint8_t*>(t.mutable_data_ptr());
  return rows;
}

// The offset in `pool` of each slot's first head, or -1.
std::vector<int64_t> slot_offsets(const Tensor& pool, const Tensor& slots) {
  const int64_t page_size = pool.size(2), capacity = pool.size(0) * page_size;
  const Indices slot_of(slots);
  std::vector<int64_t> offsets(slots.size(0));
  for (size_t i = 0; i < offsets.size(); ++i) {
    offsets[i] = slot_of(i);
    TQ_CHECK(offsets[i] >= -1 && offsets[i] < capacity, "slots must be below the pool's ", capacity,
             " positions, or -1 to skip a token; got ", offsets[i]);
  }
  std::vector<int64_t> sorted = offsets;
  std::ranges::sort(sorted);
  const auto twice = std::adjacent_find(std::ranges::lower_bound(sorted, 0), sorted.end());
  TQ_CHECK(twice == sorted.end(), "slots must be distinct, got ", *twice, " twice");
  const int64_t page_stride = byte_stride(pool, 0), row_stride = byte_stride(pool, 2);
  for (int64_t& slot : offsets) {
    if (slot >= 0) slot = slot / page_size * page_stride + slot % page_size * row_stride;
  }
  return offsets;
}

void kv_write_slots_op(const Tensor& pool, const Tensor& rows, const Tensor& slots,
                       const Text& format_name) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  check_cpu(pool, "pool");
  check_cpu(rows, "rows");
  check_cpu(slots, "slots");
  const int dim = check_write_slots(pool, rows, slots, format);

  const std::vector<int64_t> offsets = slot_offsets(pool, slots);
  StridedRows destination = writable_rows_of(pool, format, dim);
  destination.axes = {{rows.size(0), 0}, destination.axes[1]};
  destination.first_offsets = offsets.data();
  write(rows, destination);
}

Tensor kv_read_op(const Tensor& cache, const Text& format_name, ScalarType type) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  return read(cache, format, check_stored_rows(cache, "cache", format), 1, type);
}

}  // namespace

Tensor hadamard_op(const Tensor& x, int64_t block) {
  const int dim = check_hadamard(x, block);
  return read(x, float_format(parse_dtype(x.scalar_type(), "x")), dim, block, x.scalar_type());
}

void kv_write_op(const Tensor& cache, const Tensor& rows, const Text& format_name) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  check_cpu(cache, "cache");
  check_cpu(rows, "rows");
  const int dim = check_write(cache, rows, format);
  write(rows, writable_rows_of(cache, format, dim));
}

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("kv_write", TORCH_BOX(&kv_write_op));
  m.impl("kv_write_slots", TORCH_BOX(&kv_write_slots_op));
  m.impl("kv_read", TORCH_BOX(&kv_read_op));
  m.impl("hadamard", TORCH_BOX(&hadamard_op));
}

}  // namespace tq::cpu::attention
