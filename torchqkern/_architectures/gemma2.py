"""Gemma 2: a norm on each side of each block, capped logits, and a window in every other layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import (
    Architecture,
    Options,
    Shapes,
    layer_types,
    window,
    window_keys,
)
from torchqkern._architectures.layer import Attention, Layer, Mlp, Norm
from torchqkern._architectures.transforms import Shifted, Transform

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


def norm(module: str) -> Norm:
    return Norm(module, eps="eps", offset=1)


LAYER = Layer(
    before_attention=norm("input_layernorm"),
    attention=Attention(softcap="attn_logit_softcapping"),
    after_attention=norm("post_attention_layernorm"),
    before_feed_forward=norm("pre_feedforward_layernorm"),
    after_feed_forward=norm("post_feedforward_layernorm"),
)


class GemmaLike(Architecture):
    norm_eps = 1e-6

    def transform(self, tensor: str, config: Any) -> Transform:
        return Shifted(1) if tensor.endswith("_norm") else Transform()

    def attention(
        self, s: Settings, window: int | None, period: int, layers_of_27b: int
    ) -> Options:
        # The file does not hold the scale of the logits, which only the 27B models set apart.
        width = s.size("embedding_length") // s.size("attention.head_count")
        scalar = width if s.size("block_count") == layers_of_27b else self.head_dim(s)
        return {
            "query_pre_attn_scalar": scalar,
            "sliding_window": window or s.size("context_length"),
            "layer_types": layer_types(s, window, period),
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        cap = config.final_logit_softcapping
        return super().keys(config, shapes) | {"final_logit_softcapping": float(cap or 0)}


class Gemma2(GemmaLike):
    model_type = folder = "gemma2"
    gguf_name = "gemma2"
    layer_class = "Gemma2DecoderLayer"
    sharded: ClassVar = {"Gemma2Attention": LAYER.attention, "Gemma2MLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return LAYER

    def options(self, s: Settings) -> Options:
        options = super().options(s)
        s.accept("rope.freq_base_swa", options["rope_parameters"]["rope_theta"])
        return options | {
            **self.attention(s, window(s, 4096), period=2, layers_of_27b=46),
            "attn_logit_softcapping": s.get("attn_logit_softcapping", float, 50.0) or None,
            "final_logit_softcapping": s.get("final_logit_softcapping", float, 30.0) or None,
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        cap = {"attn_logit_softcapping": float(config.attn_logit_softcapping or 0)}
        return super().keys(config, shapes) | window_keys(config, period=2) | cap
