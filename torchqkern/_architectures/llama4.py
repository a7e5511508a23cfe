"""The text model of Llama 4: attention within chunks, and every fourth layer without RoPE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchqkern._architectures.base import (
    Architecture,
    Options,
    Shapes,
    has_bias,
    layer_types,
    routing,
    window,
    window_keys,
)

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_SIGMOID = 2  # llama.cpp's number for this way of routing
_EXPERTS_OF_MAVERICK = 128  # the one model with no norm on its heads, which no key tells


class Llama4(Architecture):
    model_type, folder = "llama4_text", "llama4"
    gguf_name = "llama4"
    layer_class = "Llama4TextDecoderLayer"
    rope_base = 500_000.0

    def obstacle(self, module: Any) -> str | None:
        return "its RoPE takes complex angles, and turns neighbouring features"

    def options(self, s: Settings) -> Options:
        options, chunk = super().options(s), window(s, 8192)
        layers, step = options["num_hidden_layers"], s.size("interleave_moe_layer_step")
        if step > layers:
            raise s.refusal("interleave_moe_layer_step", "some layer must have experts")
        s.accept("expert_gating_func", _SIGMOID)
        turns = [chunk is None or (layer + 1) % 4 != 0 for layer in range(layers)]
        if "attention.rope_pattern" in s:
            turns = s.per_layer("attention.rope_pattern")
        s.accept("rope.freq_base_swa", options["rope_parameters"]["rope_theta"])
        types = layer_types(s, chunk, period=4)
        return options | {
            **routing(s, "num_local_experts", normalizes=False, first=step - 1),
            "intermediate_size_mlp": options["intermediate_size"],
            "intermediate_size": s.shape(f"blk.{step - 1}.ffn_down_exps.weight")[-1],
            "interleave_moe_layer_step": step,
            "use_qk_norm": s.size("expert_count") != _EXPERTS_OF_MAVERICK,
            "no_rope_layers": [int(bool(each)) for each in turns],
            "layer_types": [kind.replace("sliding", "chunked") for kind in types],
            "attention_chunk_size": chunk,
            "attn_temperature_tuning": chunk is not None,
            "attention_bias": has_bias(s, "attn"),
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {
            **window_keys(config, period=4, kind="chunked_attention"),
            "attention.sliding_window": config.attention_chunk_size or 0,
            "attention.rope_pattern": list(map(bool, config.no_rope_layers)),
            "feed_forward_length": config.intermediate_size_mlp,
            "interleave_moe_layer_step": config.interleave_moe_layer_step,
        }
