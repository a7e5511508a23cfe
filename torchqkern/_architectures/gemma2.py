"""Gemma 2: a norm on each side of each block, capped logits, and a window in every other layer."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mlp, Norm


def norm(module: str) -> Norm:
    return Norm(module, eps="eps", offset=1)


LAYER = Layer(
    before_attention=norm("input_layernorm"),
    attention=Attention(softcap="attn_logit_softcapping"),
    after_attention=norm("post_attention_layernorm"),
    before_feed_forward=norm("pre_feedforward_layernorm"),
    after_feed_forward=norm("post_feedforward_layernorm"),
)


class Gemma2(Architecture):
    model_type = folder = "gemma2"
    layer_class = "Gemma2DecoderLayer"
    sharded: ClassVar = {"Gemma2Attention": LAYER.attention, "Gemma2MLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return LAYER
