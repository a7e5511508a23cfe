"""The text model of Gemma 3: Gemma 2, with norms on heads and two RoPE bases."""

from dataclasses import replace
from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.gemma2 import LAYER, norm
from torchqkern._architectures.layer import Attention, Layer, Mlp

# The module has an attn_logit_softcapping too, and does not apply it.
_ATTENTION = Attention(query_norm=norm("q_norm"), key_norm=norm("k_norm"))


class Gemma3(Architecture):
    model_type, folder = "gemma3_text", "gemma3"
    layer_class = "Gemma3DecoderLayer"
    sharded: ClassVar = {"Gemma3Attention": _ATTENTION, "Gemma3MLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return replace(LAYER, attention=_ATTENTION)
