"""Qwen3: Llama, with a norm on each head's query and key."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mlp, Norm

ATTENTION = Attention(query_norm=Norm("q_norm"), key_norm=Norm("k_norm"))


class Qwen3(Architecture):
    model_type = folder = "qwen3"
    layer_class = "Qwen3DecoderLayer"
    sharded: ClassVar = {"Qwen3Attention": ATTENTION, "Qwen3MLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return Layer(attention=ATTENTION)
