// The CPU bindings of kv_write, kv_write_slots, kv_read and hadamard.
#include "cpu/attention/binding.h"

namespace tq::cpu::attention {
namespace {

// A tensor's memory may be shared until it is written, so this asks for it as mutable.
StridedRows writable(const KvRows& cache) {
  StridedRows result = strided(cache.tensor, cache);
  result.data = static_cast<uint8_t*>(cache.tensor.mutable_data_ptr());
  return result;
}

void write(const KvRows& rows, const StridedRows& destination) {
  const Tensor source = with_dense_rows(rows.tensor);
  write_rows(active_kernels(), torch_machine().threads, strided(source, rows), destination);
}

// The offset in `pool` of each slot's first head, or -1.
std::vector<int64_t> slot_offsets(const Tensor& pool, const Tensor& slots) {
  const int64_t page_size = pool.size(2), capacity = pool.size(0) * page_size;
  auto offsets = read_indices<int64_t>(slots, -1, capacity, [&](int64_t, int64_t slot) {
    fail("slots must be below the pool's ", capacity, " positions, or -1 to skip a token; got ",
         slot);
  });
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

}  // namespace

void run_kv_write_slots(const KvWriteSlotsCall& call) {
  const std::vector<int64_t> offsets = slot_offsets(call.cache.tensor, call.slots);
  StridedRows destination = writable(call.cache);
  destination.axes = {{call.slots.size(0), 0}, destination.axes[1]};
  destination.first_offsets = offsets.data();
  write(call.rows, destination);
}

Tensor run_kv_read(const KvReadCall& call) {
  const Tensor source = with_dense_rows(call.source.tensor);
  const Tensor out = allocate(call.result_shape(), call.type);
  read_rows(active_kernels(), torch_machine().threads, strided(source, call.source), call.block,
            static_cast<uint8_t*>(out.mutable_data_ptr()), call.dtype);
  return out;
}

void run_kv_write(const KvWriteCall& call) { write(call.rows, writable(call.cache)); }

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("kv_write", kBoxed<check_kv_write, run_kv_write>);
  m.impl("kv_write_slots", kBoxed<check_kv_write_slots, run_kv_write_slots>);
  m.impl("kv_read", kBoxed<check_kv_read, run_kv_read>);
  m.impl("hadamard", kBoxed<check_hadamard, run_kv_read>);
}

}  // namespace tq::cpu::attention
