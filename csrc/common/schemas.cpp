// The schemas of torch.ops.torchqkern.*, which docs/ops.md describes. They are public: add to
// them, but never change one.
#include <torch/csrc/stable/library.h>

#include <string>

namespace {

constexpr const char* kSchemas[] = {
    "quantize(Tensor weight, str format) -> (Tensor, Tensor)",
    "pack(Tensor data, str format, int in_features) -> Tensor",
    "unpack(Tensor packed, str format, int out_features, int in_features) -> Tensor",
    "dequantize(Tensor packed, Tensor scales, str format, int out_features, int in_features, "
    "ScalarType dtype) -> Tensor",
    "embedding(Tensor ids, Tensor packed, Tensor scales, str format, int out_features, "
    "int in_features, ScalarType dtype) -> Tensor",
    "linear(Tensor x, Tensor packed, Tensor scales, Tensor? bias, str format, "
    "int out_features, int in_features, str? activations=None) -> Tensor",
    "moe_matmul(Tensor x, Tensor expert_ids, Tensor packed, Tensor scales, str format, "
    "int out_features, int in_features, str? activations=None) -> Tensor",
    "moe_ffn(Tensor x, Tensor expert_ids, Tensor router_weights, "
    "Tensor gate, Tensor gate_scales, str gate_format, "
    "Tensor? up, Tensor? up_scales, str? up_format, "
    "Tensor down, Tensor down_scales, str down_format, Tensor? gate_up_bias, Tensor? down_bias, "
    "int intermediate_size, str activation=\"silu\", float alpha=1.702, float limit=7.0, "
    "str? activations=None) -> Tensor",
    "attention(Tensor query, Tensor key, Tensor value, str key_format, str value_format, "
    "Tensor? mask, Tensor? sinks, float scale, float softcap, str causal, int window, "
    "Tensor? logit_offsets=None) -> (Tensor, Tensor)",
    "paged_attention(Tensor query, Tensor key_pool, Tensor value_pool, str key_format, "
    "str value_format, Tensor block_table, Tensor query_starts, Tensor key_lengths, "
    "Tensor? sinks, float scale, float softcap, int window, Tensor? key_mask=None, "
    "Tensor? logit_offsets=None, int output_rotation=0) -> (Tensor, Tensor)",
    "kv_write(Tensor(a!) cache, Tensor rows, str format) -> ()",
    "kv_write_slots(Tensor(a!) pool, Tensor rows, Tensor slots, str format) -> ()",
    "kv_read(Tensor cache, str format, ScalarType dtype) -> Tensor",
    "hadamard(Tensor x, int block) -> Tensor",
    "add_norm(Tensor x, Tensor? update, Tensor? update_weight, float update_eps, Tensor? weight, "
    "float eps, float offset, float scale) -> (Tensor, Tensor)",
    "rope(Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads, Tensor? query_weight, "
    "Tensor? key_weight, float eps, float offset) -> (Tensor, Tensor, Tensor)",
    "rope_write(Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads, Tensor? query_weight, "
    "Tensor? key_weight, float eps, float offset, Tensor(a!) key_pool, Tensor(b!) value_pool, "
    "Tensor slots, str key_format, str value_format, Tensor? balance, int key_rotation, "
    "int value_rotation, bool with_offsets) -> (Tensor, Tensor)",
    "route(Tensor x, Tensor norm_weight, float eps, float offset, Tensor router_weight, int top_k, "
    "bool normalize, Tensor? shared_gate) -> (Tensor, Tensor, Tensor, Tensor)",
    "fused_linear(Tensor x, Tensor[] packed, Tensor[] scales, Tensor?[] biases, str formats, "
    "int[] out_features, int in_features, Tensor? norm_weight, float eps, float offset, "
    "str? activation, Tensor? residual, float residual_scale, str? activations) -> Tensor",
    "fused_moe_ffn(Tensor x, Tensor expert_ids, Tensor router_weights, "
    "Tensor gate, Tensor gate_scales, str gate_format, "
    "Tensor? up, Tensor? up_scales, str? up_format, "
    "Tensor down, Tensor down_scales, str down_format, Tensor? gate_up_bias, Tensor? down_bias, "
    "int intermediate_size, str activation, float alpha, float limit, str? activations, "
    "Tensor? residual, float residual_scale, Tensor? shared, Tensor? shared_weight) -> Tensor",
    "causal_conv(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu, bool gated) "
    "-> Tensor",
    "gated_delta(Tensor qkv, Tensor gate, Tensor write, Tensor step, Tensor(a!) state, "
    "Tensor log_rate, Tensor step_bias, Tensor norm_weight, float eps) -> Tensor",
};

}  // namespace

STABLE_TORCH_LIBRARY(torchqkern, m) {
  for (const char* schema : kSchemas) m.def(schema);
}

// A private twin of each op, which only checks its arguments; see cpu/check_ops.cpp.
STABLE_TORCH_LIBRARY(_torchqkern_checks, m) {
  for (const std::string_view schema : kSchemas) {
    m.def(std::string(schema.substr(0, schema.find("->"))).append("-> ()").c_str());
  }
}
