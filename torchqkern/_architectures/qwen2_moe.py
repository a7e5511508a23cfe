"""Qwen2's mixture of experts, beside which a shared expert sees every token."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mixture, Mlp, Router

_MIXTURE = Mixture(
    router=Router(normalize="norm_topk_prob"),
    shared=Mlp("shared_expert"),
    shared_gate="shared_expert_gate",
)


class Qwen2Moe(Architecture):
    model_type = folder = "qwen2_moe"
    layer_class = "Qwen2MoeDecoderLayer"
    sharded: ClassVar = {"Qwen2MoeAttention": Attention(), "Qwen2MoeMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) == "Qwen2MoeMLP"
        return Layer(feed_forward=Mlp() if is_dense else _MIXTURE)
