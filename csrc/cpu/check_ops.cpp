// torch.ops._torchqkern_checks.*: each op's argument checks alone, for tensors on any device. They
// read no tensor's memory, so it need have none. Metal's kernels and the fake ones begin with
// these.
#include "common/attention_calls.h"
#include "common/fused_calls.h"
#include "common/kv_calls.h"
#include "common/layer_calls.h"
#include "common/moe_calls.h"
#include "common/recurrent_calls.h"
#include "common/weight_calls.h"
#include "cpu/binding.h"
#include "cuda/torch/layout.h"

namespace tq {
namespace {

template <auto Elsewhere, auto OnCuda>
struct CheckOnly;

// Devices are checked before layouts, so any one tensor can choose the layout.
template <class Call, class... Rest, Call (*Elsewhere)(const Tensor&, Rest...), auto OnCuda>
struct CheckOnly<Elsewhere, OnCuda> {
  static void call(const Tensor& first, Rest... rest) {
    (first.is_cuda() ? OnCuda : Elsewhere)(first, rest...);
  }
};

template <auto Elsewhere, auto OnCuda = Elsewhere>
constexpr auto kCheckOnly = TORCH_BOX((&CheckOnly<Elsewhere, OnCuda>::call));

// A packed weight on MPS or meta has the CPU's shape.
using cpu::Panels, cuda::Tiles;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_torchqkern_checks, CompositeExplicitAutograd, m) {
  m.impl("quantize", kCheckOnly<check_quantize>);
  m.impl("pack", kCheckOnly<check_pack<Panels>, check_pack<Tiles>>);
  m.impl("unpack", kCheckOnly<check_unpack<Panels>, check_unpack<Tiles>>);
  m.impl("dequantize", kCheckOnly<check_dequantize<Panels>, check_dequantize<Tiles>>);
  m.impl("embedding", kCheckOnly<check_embedding<Panels>, check_embedding<Tiles>>);
  m.impl("linear", kCheckOnly<check_linear<Panels>, check_linear<Tiles>>);
  m.impl("moe_matmul", kCheckOnly<check_moe_matmul<Panels>, check_moe_matmul<Tiles>>);
  m.impl("moe_ffn", kCheckOnly<check_moe_ffn<Panels>, check_moe_ffn<Tiles>>);
  m.impl("attention", kCheckOnly<check_attention>);
  m.impl("paged_attention", kCheckOnly<check_paged_attention>);
  m.impl("kv_write", kCheckOnly<check_kv_write>);
  m.impl("kv_write_slots", kCheckOnly<check_kv_write_slots>);
  m.impl("kv_read", kCheckOnly<check_kv_read>);
  m.impl("hadamard", kCheckOnly<check_hadamard>);
  m.impl("add_norm", kCheckOnly<check_add_norm>);
  m.impl("rope", kCheckOnly<check_rope>);
  m.impl("rope_write", kCheckOnly<check_rope_write>);
  m.impl("route", kCheckOnly<check_route>);
  m.impl("causal_conv", kCheckOnly<check_causal_conv>);
  m.impl("gated_delta", kCheckOnly<check_gated_delta>);
  m.impl("fused_linear", kCheckOnly<check_fused_linear<Panels>, check_fused_linear<Tiles>>);
  m.impl("fused_moe_ffn", kCheckOnly<check_fused_moe_ffn<Panels>, check_fused_moe_ffn<Tiles>>);
}

}  // namespace tq
