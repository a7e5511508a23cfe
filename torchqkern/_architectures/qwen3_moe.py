"""Qwen3's mixture of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Architecture, Options, has_bias
from torchqkern._architectures.layer import Layer, Mixture, Mlp, Router
from torchqkern._architectures.qwen2_moe import experts
from torchqkern._architectures.qwen3 import ATTENTION

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_MIXTURE = Mixture(router=Router(normalize="norm_topk_prob"))


class Qwen3Moe(Architecture):
    model_type = folder = "qwen3_moe"
    gguf_name = "qwen3moe"
    layer_class = "Qwen3MoeDecoderLayer"
    sharded: ClassVar = {"Qwen3MoeAttention": ATTENTION, "Qwen3MoeMLP": Mlp()}

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) == "Qwen3MoeMLP"
        return Layer(attention=ATTENTION, feed_forward=Mlp() if is_dense else _MIXTURE)

    def mlp_width(self, s: Settings) -> int:
        """No layer of a file is dense, so the key may be absent, or 0."""
        return s.get("feed_forward_length", int, 0) or s.shape("blk.0.ffn_down_exps.weight")[-1]

    def options(self, s: Settings) -> Options:
        bias = {"attention_bias": has_bias(s, "attn")}
        return super().options(s) | experts(s, normalizes=True) | bias
