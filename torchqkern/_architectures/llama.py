"""Llama, Mistral and Mixtral, whose GGUF files all have the architecture `llama`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Architecture, Options, Shapes, has_bias, routing, window
from torchqkern._architectures.layer import Attention, Layer, Mixture, Mlp
from torchqkern._architectures.transforms import Interleaved, Transform

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class LlamaLike(Architecture):
    gguf_name = "llama"

    def transform(self, tensor: str, config: Any) -> Transform:
        heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
        return Interleaved(heads[tensor]) if tensor in heads else Transform()


def _has_experts(s: Settings) -> bool:
    return s.get("expert_count", int, 0) > 0


class Llama(LlamaLike):
    model_type = folder = "llama"
    layer_class = "LlamaDecoderLayer"
    sharded: ClassVar = {"LlamaAttention": Attention(), "LlamaMLP": Mlp()}

    def takes(self, s: Settings) -> bool:
        return not _has_experts(s) and not window(s)

    def options(self, s: Settings) -> Options:
        biases = {"attention_bias": has_bias(s, "attn"), "mlp_bias": has_bias(s, "ffn")}
        return super().options(s) | biases


class Mistral(LlamaLike):
    model_type = folder = "mistral"
    layer_class = "MistralDecoderLayer"
    sharded: ClassVar = {"MistralAttention": Attention(), "MistralMLP": Mlp()}

    def takes(self, s: Settings) -> bool:
        return not _has_experts(s) and window(s) is not None

    def options(self, s: Settings) -> Options:
        return super().options(s) | {"sliding_window": window(s)}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {"attention.sliding_window": config.sliding_window}


class Mixtral(LlamaLike):
    model_type = folder = "mixtral"
    layer_class = "MixtralDecoderLayer"
    sharded: ClassVar = {"MixtralAttention": Attention()}
    rope_base = 1_000_000.0

    def layer(self, module: Any) -> Layer:
        return Layer(feed_forward=Mixture(jitter="jitter_noise"))

    def takes(self, s: Settings) -> bool:
        return _has_experts(s)

    def options(self, s: Settings) -> Options:
        return super().options(s) | routing(s, "num_local_experts") | {"sliding_window": window(s)}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {"attention.sliding_window": config.sliding_window}
