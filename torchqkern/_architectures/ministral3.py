"""The text model of Mistral 3: Llama, with queries that grow past the original context."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from torchqkern._architectures import rope
from torchqkern._architectures.base import Options, Shapes, window
from torchqkern._architectures.layer import Attention, Layer, Mlp
from torchqkern._architectures.llama import LlamaLike
from torchqkern._architectures.rope_keys import rope_keys

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


def _temperature(attention: Any, positions: Tensor, cache: Any) -> Tensor | None:
    parameters = attention.config.rope_parameters
    if (beta := parameters["llama_4_scaling_beta"]) == 0:
        return None
    contexts = positions // parameters["original_max_position_embeddings"]
    return contexts.log1p().mul_(beta).add_(1)  # type: ignore[no-any-return]


_ATTENTION = Attention(query_scale=_temperature)


class Ministral3(LlamaLike):
    model_type = folder = "ministral3"
    gguf_name = "mistral3"
    layer_class = "Ministral3DecoderLayer"
    sharded: ClassVar = {"Ministral3Attention": _ATTENTION, "Ministral3MLP": Mlp()}
    rope_base = 1_000_000.0

    def layer(self, module: Any) -> Layer:
        return Layer(attention=_ATTENTION)

    def options(self, s: Settings) -> Options:
        return super().options(s) | {"sliding_window": window(s)}

    def rope(self, s: Settings) -> Options:
        multiplier = s.get("rope.scaling.yarn_log_multiplier", float, 0.0)
        return rope.scaling(s, self.rope_width(s), log_multiplier=multiplier) | {
            "rope_theta": s.positive("rope.freq_base", self.rope_base),
            "original_max_position_embeddings": rope.original_context(s),
            "llama_4_scaling_beta": s.get("attention.temperature_scale", float, 0.0),
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        beta = float(config.rope_parameters["llama_4_scaling_beta"])
        own = {
            "attention.sliding_window": config.sliding_window,
            "attention.temperature_scale": beta,
        }
        return super().keys(config, shapes) | own

    def rope_keys(self, config: Any, head_dim: int) -> Options:
        multiplier = float(config.rope_parameters.get("mscale_all_dim") or 0)
        return rope_keys(config, head_dim, log_multiplier=multiplier)
