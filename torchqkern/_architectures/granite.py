"""Granite: Llama, with four scales of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Options, Shapes, has_bias
from torchqkern._architectures.layer import Attention, Layer, Mlp
from torchqkern._architectures.llama import LlamaLike

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class GraniteLike(LlamaLike):
    def embed(self, decoder: Any, tokens: Any) -> Any:
        return decoder.embed_tokens(tokens) * decoder.embedding_multiplier

    def options(self, s: Settings) -> Options:
        if not s.get("rope.scaling.finetuned", bool, True):
            raise s.refusal("rope.scaling.finetuned", "in Granite's files that turns RoPE off")
        return super().options(s) | {
            "attention_bias": has_bias(s, "attn"),
            "logits_scaling": s.positive("logit_scale", 1.0),
            "embedding_multiplier": s.get("embedding_scale", float, 0.0) or 1.0,
            "residual_multiplier": s.get("residual_scale", float, 0.0) or 1.0,
            "attention_multiplier": s.get("attention.scale", float, 0.0)
            or self.head_dim(s) ** -0.5,
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {
            "logit_scale": float(config.logits_scaling),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "attention.scale": float(config.attention_multiplier),
        }


class Granite(GraniteLike):
    model_type = folder = "granite"
    gguf_name = "granite"
    layer_class = "GraniteDecoderLayer"
    sharded: ClassVar = {"GraniteAttention": Attention(), "GraniteMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return Layer(residual_scale="residual_multiplier")

    def options(self, s: Settings) -> Options:
        # Granite 4's dense models have the keys of its hybrid ones, and of where images enter.
        s.ignore("expert_shared_feed_forward_length", "ssm.*", "deepstack_mapping")
        return super().options(s) | {"mlp_bias": has_bias(s, "ffn")}
