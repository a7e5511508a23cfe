"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures.base import Options, Shapes, has_bias
from torchqkern._architectures.layer import Attention, Layer, Mlp, Rope
from torchqkern._architectures.llama import LlamaLike

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_ATTENTION = Attention(rope=Rope(is_used="use_rope"))


class SmolLm3(LlamaLike):
    model_type = folder = "smollm3"
    gguf_name = "smollm3"
    layer_class = "SmolLM3DecoderLayer"
    sharded: ClassVar = {"SmolLM3Attention": _ATTENTION, "SmolLM3MLP": Mlp()}
    rope_base = 2_000_000.0

    def layer(self, module: Any) -> Layer:
        return Layer(attention=_ATTENTION)

    def options(self, s: Settings) -> Options:
        options = super().options(s)
        if "attention.rope_pattern" in s:  # transformers' list, too, marks the layers with RoPE
            options["no_rope_layers"] = [
                int(bool(x)) for x in s.per_layer("attention.rope_pattern")
            ]
        return options | {"attention_bias": has_bias(s, "attn"), "mlp_bias": has_bias(s, "ffn")}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        turns = list(map(bool, config.no_rope_layers[: config.num_hidden_layers]))
        return super().keys(config, shapes) | {"attention.rope_pattern": turns}
