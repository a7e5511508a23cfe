// The CPU kernels of the attention and KV ops, for other bindings to call.
#pragma once

#include <tuple>

#include "common/attention_calls.h"
#include "common/kv_calls.h"
#include "cpu/binding.h"

namespace tq::cpu::attention {

std::tuple<Tensor, Tensor> run_attention(const AttentionCall& call);
void run_kv_write(const KvWriteCall& call);
Tensor run_kv_read(const KvReadCall& call);

// These take their schemas' arguments, on the CPU.
inline constexpr auto attention_op = Checked<check_attention, run_attention>::call;
inline constexpr auto kv_write_op = Checked<check_kv_write, run_kv_write>::call;
inline constexpr auto hadamard_op = Checked<check_hadamard, run_kv_read>::call;

}  // namespace tq::cpu::attention
