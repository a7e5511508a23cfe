"""Llama, Mistral and Mixtral, whose GGUF files all have the architecture `llama`."""

from typing import Any, ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Layer, Mixture, Mlp


class Llama(Architecture):
    model_type = folder = "llama"
    layer_class = "LlamaDecoderLayer"
    sharded: ClassVar = {"LlamaAttention": Attention(), "LlamaMLP": Mlp()}


class Mistral(Architecture):
    model_type = folder = "mistral"
    layer_class = "MistralDecoderLayer"
    sharded: ClassVar = {"MistralAttention": Attention(), "MistralMLP": Mlp()}


class Mixtral(Architecture):
    model_type = folder = "mixtral"
    layer_class = "MixtralDecoderLayer"
    sharded: ClassVar = {"MixtralAttention": Attention()}

    def layer(self, module: Any) -> Layer:
        return Layer(feed_forward=Mixture(jitter="jitter_noise"))
