"""LFM2: attention in a few layers, and a short gated convolution in the rest."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Architecture, Options, Shapes, window
from torchqkern._architectures.layer import Attention, Layer, Mixer, Mlp, Norm, Recurrence

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_KV_HEADS = "attention.head_count_kv"
_ATTENTION = Attention(
    output="out_proj", query_norm=Norm("q_layernorm"), key_norm=Norm("k_layernorm"), dropout=None
)
_MLP = Mlp("feed_forward", ("w1", "w3"), "w2", activation=None)
_LAYER = Layer(Norm("operator_norm"), _ATTENTION, None, Norm("ffn_norm"), _MLP)
_RECURRENT = replace(_LAYER, mixer=Mixer("conv", Recurrence(("in_proj",), "conv", is_gated=True)))


def _kv_heads(s: Settings) -> list[int]:
    """Of each layer. One that has none has a convolution."""
    if not s.is_list(_KV_HEADS):
        return [s.size(_KV_HEADS, s.size("attention.head_count"))] * s.size("block_count")
    counts = s.per_layer(_KV_HEADS)
    if len(set(counts) - {0}) != 1 or not all(type(n) is int and n >= 0 for n in counts):
        raise s.refusal(_KV_HEADS, "some layers must have attention, and all with the same number")
    return counts


class Lfm2(Architecture):
    model_type = folder = "lfm2"
    gguf_name = "lfm2"
    layer_class = "Lfm2DecoderLayer"
    sharded: ClassVar = {"Lfm2Attention": _ATTENTION, "Lfm2MLP": _MLP}
    rope_base = 1_000_000.0

    def layer(self, module: Any) -> Layer:
        return _LAYER if module.is_attention_layer else _RECURRENT

    def kv_heads(self, s: Settings) -> int:
        return max(_kv_heads(s))

    def first_attention(self, s: Settings) -> int:
        return _kv_heads(s).index(self.kv_heads(s))

    def options(self, s: Settings) -> Options:
        if (window(s) or math.inf) < s.size("context_length"):
            raise s.refusal("attention.sliding_window", "it must be 0, or span the whole context")
        options = super().options(s)
        options["norm_eps"] = options.pop("rms_norm_eps")
        return options | {
            "layer_types": ["full_attention" if heads else "conv" for heads in _kv_heads(s)],
            "conv_L_cache": s.size("shortconv.l_cache"),
            "block_auto_adjust_ff_dim": False,  # the file has the adjusted width
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        heads = [config.num_key_value_heads * (x == "full_attention") for x in config.layer_types]
        own = {_KV_HEADS: heads, "shortconv.l_cache": config.conv_L_cache}
        return super().keys(config, shapes) | own
