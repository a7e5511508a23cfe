"""Qwen3: Llama, with a norm on each head's query and key."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Architecture, Options, has_bias
from torchqkern._architectures.layer import Attention, Layer, Mlp, Norm

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

ATTENTION = Attention(query_norm=Norm("q_norm"), key_norm=Norm("k_norm"))


class Qwen3(Architecture):
    model_type = folder = "qwen3"
    gguf_name = "qwen3"
    layer_class = "Qwen3DecoderLayer"
    sharded: ClassVar = {"Qwen3Attention": ATTENTION, "Qwen3MLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return Layer(attention=ATTENTION)

    def options(self, s: Settings) -> Options:
        return super().options(s) | {"attention_bias": has_bias(s, "attn")}
