"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from typing import ClassVar

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Attention, Mlp


class Qwen2(Architecture):
    model_type = folder = "qwen2"
    layer_class = "Qwen2DecoderLayer"
    sharded: ClassVar = {"Qwen2Attention": Attention(), "Qwen2MLP": Mlp()}
