"""Granite's mixture of experts: Mixtral, with four scales of its own."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mixture, Router


class GraniteMoe(Architecture):
    model_type = folder = "granitemoe"
    layer_class = "GraniteMoeDecoderLayer"
    sharded: ClassVar = {"GraniteMoeAttention": Attention()}

    def layer(self, module: Any) -> Layer:
        mixture = Mixture("block_sparse_moe", Router("router"))
        return Layer(feed_forward=mixture, residual_scale="residual_multiplier")
