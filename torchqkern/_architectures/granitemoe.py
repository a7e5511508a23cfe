"""Granite's mixture of experts: Mixtral, with four scales of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Options, routing
from torchqkern._architectures.granite import GraniteLike
from torchqkern._architectures.layer import Attention, Layer, Mixture, Router

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class GraniteMoe(GraniteLike):
    model_type = folder = "granitemoe"
    gguf_name = "granitemoe"
    layer_class = "GraniteMoeDecoderLayer"
    sharded: ClassVar = {"GraniteMoeAttention": Attention()}
    renamed: ClassVar = {"block_sparse_moe": "mlp", "router": "gate"}

    def layer(self, module: Any) -> Layer:
        mixture = Mixture("block_sparse_moe", Router("router"))
        return Layer(feed_forward=mixture, residual_scale="residual_multiplier")

    def options(self, s: Settings) -> Options:
        return super().options(s) | routing(s, "num_local_experts")
