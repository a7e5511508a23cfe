"""Granite's mixture of experts: Mixtral, with four scales of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Options, has_bias, routing
from torchqkern._architectures.layer import Attention, Layer, Mixture, Router
from torchqkern._architectures.llama import LlamaLike

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class GraniteMoe(LlamaLike):
    model_type = folder = "granitemoe"
    gguf_name = "granitemoe"
    layer_class = "GraniteMoeDecoderLayer"
    sharded: ClassVar = {"GraniteMoeAttention": Attention()}
    renamed: ClassVar = {"block_sparse_moe": "mlp", "router": "gate"}

    def layer(self, module: Any) -> Layer:
        mixture = Mixture("block_sparse_moe", Router("router"))
        return Layer(feed_forward=mixture, residual_scale="residual_multiplier")

    def options(self, s: Settings) -> Options:
        if not s.get("rope.scaling.finetuned", bool, True):
            raise s.refusal("rope.scaling.finetuned", "in Granite's files that turns RoPE off")
        return super().options(s) | {
            **routing(s, "num_local_experts"),
            "attention_bias": has_bias(s, "attn"),
            "logits_scaling": s.positive("logit_scale", 1.0),
            "embedding_multiplier": s.get("embedding_scale", float, 0.0) or 1.0,
            "residual_multiplier": s.get("residual_scale", float, 0.0) or 1.0,
            "attention_multiplier": s.get("attention.scale", float, 0.0)
            or self.head_dim(s) ** -0.5,
        }
