"""The text model of Gemma 3: Gemma 2, with norms on heads and two RoPE bases."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures import rope
from torchqkern._architectures.base import Options, Shapes, window, window_keys
from torchqkern._architectures.gemma2 import LAYER, GemmaLike, norm
from torchqkern._architectures.layer import Attention, Layer, Mlp

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

# The module has an attn_logit_softcapping too, and does not apply it.
_ATTENTION = Attention(query_norm=norm("q_norm"), key_norm=norm("k_norm"))


class Gemma3(GemmaLike):
    model_type, folder = "gemma3_text", "gemma3"
    gguf_name = "gemma3"
    layer_class = "Gemma3DecoderLayer"
    sharded: ClassVar = {"Gemma3Attention": _ATTENTION, "Gemma3MLP": Mlp()}
    unused_tensors = ("v.", "mm.")  # Ollama keeps the vision tower in the same file
    rope_base = 1_000_000.0

    def angles(self, decoder: Any, x: Any, positions: Any) -> list[Any]:
        kinds = decoder.config.layer_types
        of_kind = {kind: decoder.rotary_emb(x, positions, kind) for kind in set(kinds)}
        return [of_kind[kind] for kind in kinds]

    def layer(self, module: Any) -> Layer:
        return replace(LAYER, attention=_ATTENTION)

    def options(self, s: Settings) -> Options:
        s.ignore("vision.*", "mm.*")
        return super().options(s) | {
            **self.attention(s, window(s), period=6, layers_of_27b=62),
            "final_logit_softcapping": s.get("final_logit_softcapping", float, 0.0) or None,
        }

    def rope(self, s: Settings) -> Options:
        """Ollama has its own names for the bases, and leaves out the larger models' scaling."""
        is_ollama = "rope.local.freq_base" in s or "rope.freq_base" not in s
        is_large = s.size("block_count") in (34, 48, 62) or s.size("context_length") >= 131_072
        s.also_spelled("rope.freq_base", "rope.global.freq_base")
        s.also_spelled("rope.freq_base_swa", "rope.local.freq_base")
        width = self.rope_width(s)
        full = rope.scaling(s, width, default_factor=8.0 if is_ollama and is_large else 1.0)
        full["rope_theta"] = s.positive("rope.freq_base", self.rope_base)
        sliding = rope.linear(s, width) | {"rope_theta": s.positive("rope.freq_base_swa", 10_000.0)}
        return {"full_attention": full, "sliding_attention": sliding}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | window_keys(config, period=6)
