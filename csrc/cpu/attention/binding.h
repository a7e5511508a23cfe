// The CPU kernels of the attention and KV ops, for other bindings to call.
#pragma once

#include <tuple>

#include "common/attention_calls.h"
#include "common/kv_calls.h"
#include "cpu/attention/kv_rows.h"
#include "cpu/binding.h"

namespace tq::cpu::attention {

// `t` is the tensor of `rows`, or a copy, with dense rows.
inline StridedRows strided(const Tensor& t, const KvRows& rows) {
  StridedRows result{const_cast<uint8_t*>(bytes_of(t)), &rows.format, rows.dim};
  result.axes.reserve(t.dim() - 1);
  for (int64_t i = 0; i + 1 < t.dim(); ++i) result.axes.push_back({t.size(i), byte_stride(t, i)});
  return result;
}

std::tuple<Tensor, Tensor> run_attention(const AttentionCall& call);
std::tuple<Tensor, Tensor> run_paged_attention(PagedAttentionCall call);
void run_kv_write(const KvWriteCall& call);
void run_kv_write_slots(const KvWriteSlotsCall& call);
Tensor run_kv_read(const KvReadCall& call);

// These take their schemas' arguments, on the CPU.
inline constexpr auto paged_attention_op =
    Checked<check_paged_attention, run_paged_attention>::call;
inline constexpr auto kv_write_slots_op = Checked<check_kv_write_slots, run_kv_write_slots>::call;

}  // namespace tq::cpu::attention
