"""Qwen3.5's mixture of experts, with a shared one as in Qwen2's."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Options, Shapes, routing
from torchqkern._architectures.layer import Layer, Mixture, Mlp
from torchqkern._architectures.qwen3_5 import LAYER, Qwen3_5

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_MIXTURE = Mixture(shared=Mlp("shared_expert"), shared_gate="shared_expert_gate")


class Qwen3_5Moe(Qwen3_5):
    model_type, folder = "qwen3_5_moe_text", "qwen3_5_moe"
    gguf_name = "qwen35moe"
    layer_class = "Qwen3_5MoeDecoderLayer"
    sharded: ClassVar = {"Qwen3_5MoeAttention": LAYER.attention, "Qwen3_5MoeMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        return replace(super().layer(module), feed_forward=_MIXTURE)

    def mlp_width(self, s: Settings) -> int:
        """The shared expert's. No layer is dense."""
        width = s.shape("blk.0.ffn_down_shexp.weight")[-1]
        s.accept("expert_shared_feed_forward_length", 0, width)
        s.ignore("feed_forward_length")
        return width

    def options(self, s: Settings) -> Options:
        options = super().options(s) | routing(s, "num_experts")
        options["shared_expert_intermediate_size"] = options.pop("intermediate_size")
        return options | {"moe_intermediate_size": s.shape("blk.0.ffn_down_exps.weight")[-1]}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
        return super().keys(config, shapes) | shared
