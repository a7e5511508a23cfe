// The schemas of torch.ops.torchqkern.*, which docs/ops.md describes. They are public: add to
// them, but never change one.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(torchqkern, m) {
  m.def("quantize(Tensor weight, str format) -> (Tensor, Tensor)");
  m.def("pack(Tensor data, str format, int in_features) -> Tensor");
  m.def("unpack(Tensor packed, str format, int out_features, int in_features) -> Tensor");
  m.def(
      "dequantize(Tensor packed, Tensor scales, str format, int out_features, int in_features, "
      "ScalarType dtype) -> Tensor");
  m.def(
      "embedding(Tensor ids, Tensor packed, Tensor scales, str format, int out_features, "
      "int in_features, ScalarType dtype) -> Tensor");
  m.def(
      "linear(Tensor x, Tensor packed, Tensor scales, Tensor? bias, str format, "
      "int out_features, int in_features, str? activations=None) -> Tensor");
  m.def(
      "moe_matmul(Tensor x, Tensor expert_ids, Tensor packed, Tensor scales, str format, "
      "int out_features, int in_features, str? activations=None) -> Tensor");
  m.def(
      "moe_ffn(Tensor x, Tensor expert_ids, Tensor router_weights, "
      "Tensor gate, Tensor gate_scales, str gate_format, "
      "Tensor? up, Tensor? up_scales, str? up_format, "
      "Tensor down, Tensor down_scales, str down_format, Tensor? gate_up_bias, Tensor? down_bias, "
      "int intermediate_size, str activation=\"silu\", float alpha=1.702, float limit=7.0, "
      "str? activations=None) -> Tensor");
  m.def(
      "attention(Tensor query, Tensor key, Tensor value, str key_format, str value_format, "
      "Tensor? mask, Tensor? sinks, float scale, float softcap, str causal, int window, "
      "Tensor? logit_offsets=None) -> (Tensor, Tensor)");
  m.def(
      "paged_attention(Tensor query, Tensor key_pool, Tensor value_pool, str key_format, "
      "str value_format, Tensor block_table, Tensor query_starts, Tensor key_lengths, "
      "Tensor? sinks, float scale, float softcap, int window, Tensor? key_mask=None, "
      "Tensor? logit_offsets=None) -> (Tensor, Tensor)");
  m.def("kv_write(Tensor(a!) cache, Tensor rows, str format) -> ()");
  m.def("kv_write_slots(Tensor(a!) pool, Tensor rows, Tensor slots, str format) -> ()");
  m.def("kv_read(Tensor cache, str format, ScalarType dtype) -> Tensor");
  m.def("hadamard(Tensor x, int block) -> Tensor");
}
