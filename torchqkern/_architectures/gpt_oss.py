"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchqkern._architectures.base import (
    Architecture,
    Options,
    Shapes,
    layer_types,
    routing,
    window,
    window_keys,
)
from torchqkern._architectures.layer import Attention, Called, Layer, Rope

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_LAYER = Layer(
    attention=Attention(rope=Rope(per_pair=True), sinks="sinks"),
    feed_forward=Called("the router has a bias", gives_tuple=True),
)
_SOFTMAX_OF_THE_CHOSEN = 3  # llama.cpp's number for this way of routing


class GptOss(Architecture):
    model_type = folder = "gpt_oss"
    gguf_name = "gpt-oss"
    layer_class = "GptOssDecoderLayer"
    rope_base = 150_000.0

    def layer(self, module: Any) -> Layer:
        return _LAYER

    def mlp_width(self, s: Settings) -> int:
        s.ignore("feed_forward_length")  # there are only experts
        return s.shape("blk.0.ffn_down_exps.weight")[-1]

    def options(self, s: Settings) -> Options:
        options, size = super().options(s), window(s, 128)
        s.accept("expert_gating_func", _SOFTMAX_OF_THE_CHOSEN)
        s.accept("rope.freq_base_swa", options["rope_parameters"]["rope_theta"])
        return options | {
            **routing(s, "num_local_experts"),
            "sliding_window": size or s.size("context_length"),
            "layer_types": layer_types(s, size, period=2),
        }

    def rope(self, s: Settings) -> Options:
        """The model's YaRN does not round its bounds, and the first files do not say so."""
        parameters = super().rope(s)
        if parameters["rope_type"] == "yarn":
            parameters["truncate"] = s.get("rope.scaling.yarn_truncate", bool, False)
        return parameters

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | window_keys(config, period=2)
