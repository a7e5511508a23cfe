"""Phi-3 and Phi-4: fused projections, and RoPE that may turn a part of each head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchqkern._architectures import rope
from torchqkern._architectures.base import Architecture, Options, Shapes, window
from torchqkern._architectures.layer import Attention, Layer, Mlp
from torchqkern._architectures.rope_keys import rope_keys

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class Phi3(Architecture):
    model_type = folder = "phi3"
    gguf_name = "phi3"
    layer_class = "Phi3DecoderLayer"

    def layer(self, module: Any) -> Layer:
        return Layer(
            attention=Attention(projections=("qkv_proj",)),
            feed_forward=Mlp(projections=("gate_up_proj",), activation="activation_fn"),
            dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        )

    def options(self, s: Settings) -> Options:
        original = {"original_max_position_embeddings": rope.original_context(s)}
        return super().options(s) | original | {"sliding_window": window(s)}

    def rope_width(self, s: Settings) -> int:
        return rope.partial_width(s, self.head_dim(s))

    def rope(self, s: Settings) -> Options:
        parameters, width, head_dim = super().rope(s), self.rope_width(s), self.head_dim(s)
        if parameters["rope_type"] == "yarn":
            raise s.refusal("rope.scaling.type", "transformers' Phi-3 has no YaRN")
        if parameters["rope_type"] == "linear":  # which it takes only as a list
            parameters |= rope.listed(s, *([parameters["factor"]] * (width // 2) for _ in range(2)))
        return parameters | rope.fraction(width, head_dim)

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {
            "attention.sliding_window": config.sliding_window or 0,
            "rope.scaling.original_context_length": config.original_max_position_embeddings,
        }

    def rope_keys(self, config: Any, head_dim: int) -> Options:
        return rope_keys(config, head_dim, takes_one_list=False)
