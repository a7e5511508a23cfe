// What the bindings of the attention and KV ops share.
#pragma once

#include "common/attention_calls.h"
#include "cpu/attention/kv_rows.h"
#include "cpu/binding.h"

namespace tq::cpu::attention {

inline void check_cpu(const Tensor& t, const char* name) {
  TQ_CHECK(t.is_cpu(), name, " must be on the CPU with the other tensors, got ", device_text(t));
}

// t: (..., row), checked and with dense rows.
inline StridedRows rows_of(const Tensor& t, const KvFormat& format, int dim) {
  StridedRows rows{const_cast<uint8_t*>(bytes_of(t)), &format, dim};
  rows.axes.reserve(t.dim() - 1);
  for (int64_t i = 0; i + 1 < t.dim(); ++i) rows.axes.push_back({t.size(i), byte_stride(t, i)});
  return rows;
}

// The kernels of the ops of these names, which take their schemas' arguments.
std::tuple<Tensor, Tensor> attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const Text& key_format, const Text& value_format,
                                        const std::optional<Tensor>& mask,
                                        const std::optional<Tensor>& sinks, double scale,
                                        double softcap, const Text& causal_name, int64_t window,
                                        const std::optional<Tensor>& logit_offsets);
Tensor hadamard_op(const Tensor& x, int64_t block);
void kv_write_op(const Tensor& cache, const Tensor& rows, const Text& format_name);

// Reads checked int32 or int64 tensors of rank 1 or 2.
class Indices {
 public:
  explicit Indices(const Tensor& t)
      : data_(t.const_data_ptr()),
        is_wide_(t.scalar_type() == ScalarType::Long),
        strides_{t.strides().front(), t.strides().back()} {}

  int64_t operator()(int64_t i, int64_t j = 0) const {
    const int64_t offset = i * strides_[0] + j * strides_[1];
    return is_wide_ ? static_cast<const int64_t*>(data_)[offset]
                    : static_cast<const int32_t*>(data_)[offset];
  }

 private:
  const void* data_;
  bool is_wide_;
  int64_t strides_[2];
};

}  // namespace tq::cpu::attention
