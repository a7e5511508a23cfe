"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from torchqkern._architectures.base import Architecture, Options, window
from torchqkern._architectures.layer import Attention, Mlp

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


class Qwen2(Architecture):
    model_type = folder = "qwen2"
    gguf_name = "qwen2"
    layer_class = "Qwen2DecoderLayer"
    sharded: ClassVar = {"Qwen2Attention": Attention(), "Qwen2MLP": Mlp()}

    def options(self, s: Settings) -> Options:
        s.ignore("use_parallel_residual")  # Qwen1.5's own files set it, and it is not so
        if (window(s) or math.inf) < s.size("context_length"):
            raise s.refusal("attention.sliding_window", "it must be 0, or span the whole context")
        return super().options(s)
