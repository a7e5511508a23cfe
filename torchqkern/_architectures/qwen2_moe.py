"""Qwen2's mixture of experts, beside which a shared expert sees every token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Architecture, Options, Shapes, routing
from torchqkern._architectures.layer import Attention, Layer, Mixture, Mlp, Router

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_MIXTURE = Mixture(
    router=Router(normalize="norm_topk_prob"),
    shared=Mlp("shared_expert"),
    shared_gate="shared_expert_gate",
)


def experts(s: Settings, normalizes: bool) -> Options:
    """Early files lack the key for the experts' width, so it comes from the tensors."""
    normalizes = s.get("norm_top_k_prob", bool, normalizes)  # Ollama's
    width = s.shape("blk.0.ffn_down_exps.weight")[-1]
    options = {"moe_intermediate_size": width, "norm_topk_prob": normalizes}
    return options | routing(s, "num_experts", normalizes)


class Qwen2Moe(Architecture):
    model_type = folder = "qwen2_moe"
    gguf_name = "qwen2moe"
    layer_class = "Qwen2MoeDecoderLayer"
    sharded: ClassVar = {"Qwen2MoeAttention": Attention(), "Qwen2MoeMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) == "Qwen2MoeMLP"
        return Layer(feed_forward=Mlp() if is_dense else _MIXTURE)

    def options(self, s: Settings) -> Options:
        width = s.shape("blk.0.ffn_down_shexp.weight")[-1]
        s.accept("expert_shared_feed_forward_length", 0, width)
        shared = {"shared_expert_intermediate_size": width}
        return super().options(s) | experts(s, normalizes=False) | shared

    def keys(self, config: Any, shapes: Shapes) -> Options:
        shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
        return super().keys(config, shapes) | shared
