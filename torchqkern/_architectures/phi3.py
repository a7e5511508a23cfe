"""Phi-3 and Phi-4: fused projections, and RoPE that may turn a part of each head."""

from typing import Any

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mlp


class Phi3(Architecture):
    model_type = folder = "phi3"
    layer_class = "Phi3DecoderLayer"

    def layer(self, module: Any) -> Layer:
        return Layer(
            attention=Attention(projections=("qkv_proj",)),
            feed_forward=Mlp(projections=("gate_up_proj",), activation="activation_fn"),
            dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        )
