"""OLMo 2 and 3, whose files both have the architecture `olmo2`: a norm after each block only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import (
    Architecture,
    Options,
    Shapes,
    has_bias,
    layer_types,
    window,
    window_keys,
)
from torchqkern._architectures.layer import Attention, Layer, Mlp, Norm

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_LAYER = Layer(
    before_attention=None,
    attention=Attention(query_norm=Norm("q_norm"), key_norm=Norm("k_norm"), norms_span_heads=True),
    after_attention=Norm("post_attention_layernorm"),
    before_feed_forward=None,
    after_feed_forward=Norm("post_feedforward_layernorm"),
)


class OlmoLike(Architecture):
    gguf_name = "olmo2"
    rope_base = 500_000.0

    def layer(self, module: Any) -> Layer:
        return _LAYER

    def options(self, s: Settings) -> Options:
        return super().options(s) | {"attention_bias": has_bias(s, "attn")}


class Olmo2(OlmoLike):
    model_type = folder = "olmo2"
    layer_class = "Olmo2DecoderLayer"
    sharded: ClassVar = {"Olmo2MLP": Mlp()}

    def takes(self, s: Settings) -> bool:
        return window(s) is None


class Olmo3(OlmoLike):
    model_type = folder = "olmo3"
    layer_class = "Olmo3DecoderLayer"
    sharded: ClassVar = {"Olmo3MLP": Mlp()}

    def takes(self, s: Settings) -> bool:
        return window(s) is not None

    def options(self, s: Settings) -> Options:
        types = layer_types(s, window(s), period=4)
        return super().options(s) | {"sliding_window": window(s), "layer_types": types}

    def rope(self, s: Settings) -> Options:
        """Only the layers that see the whole context are scaled."""
        full = super().rope(s)
        base = s.positive("rope.freq_base_swa", full["rope_theta"])
        sliding = {"rope_type": "default", "rope_theta": base}
        return {"full_attention": full, "sliding_attention": sliding}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | window_keys(config, period=4)
