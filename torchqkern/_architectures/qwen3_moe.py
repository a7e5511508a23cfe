"""Qwen3's mixture of experts."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Layer, Mixture, Mlp, Router
from torchqkern._architectures.qwen3 import ATTENTION

_MIXTURE = Mixture(router=Router(normalize="norm_topk_prob"))


class Qwen3Moe(Architecture):
    model_type = folder = "qwen3_moe"
    layer_class = "Qwen3MoeDecoderLayer"
    sharded: ClassVar = {"Qwen3MoeAttention": ATTENTION, "Qwen3MoeMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) == "Qwen3MoeMLP"
        return Layer(attention=ATTENTION, feed_forward=Mlp() if is_dense else _MIXTURE)
