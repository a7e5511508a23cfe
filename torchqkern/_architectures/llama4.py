"""The text model of Llama 4: attention within chunks, and every fourth layer without RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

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
from torchqkern._architectures.layer import Attention, Called, Layer, Mlp, Norm, Rope
from torchqkern.nn.experts import Llama4Experts, QuantExperts

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_SIGMOID = 2  # llama.cpp's number for this way of routing
_EXPERTS_OF_MAVERICK = 128  # the one model with no norm on its heads, which no key tells


def _temperature(attention: Any, positions: Tensor, cache: Any) -> Tensor | None:
    """transformers counts the cache's positions for this, and padding with them."""
    if attention.use_rope or not attention.attn_temperature_tuning:
        return None
    seen = 0 if cache is None else cache.get_seq_length(attention.layer_idx)
    counts = torch.arange(1, positions.shape[-1] + 1, device=positions.device)[None] + seen
    return (counts // attention.floor_scale).float().log1p_().mul_(attention.attn_scale).add_(1)  # type: ignore[no-any-return]


def _is_bare(module: Any) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _mixture(parts: Mapping[str, Any], x: Tensor) -> Tensor:
    """A score scales an expert's input. transformers' block copies every token for every expert."""
    block = parts["feed_forward"]
    is_own = Llama4().class_of(block) == "Llama4TextMoe" and type(block.experts) is Llama4Experts
    if not (is_own and _is_bare(block) and _is_bare(block.experts)):
        return block(x)[0].view_as(x)  # type: ignore[no-any-return]
    tokens = x.flatten(0, 1)
    scores, ids = block.router(tokens)[0].topk(block.router.top_k)
    scaled, ids = (tokens[:, None] * scores[:, :, None]).flatten(0, 1), ids.view(-1, 1)
    routed = QuantExperts.forward(block.experts, scaled, ids, scaled.new_ones(ids.shape))
    return (block.shared_expert(tokens) + routed.unflatten(0, scores.shape).sum(1)).view_as(x)  # type: ignore[no-any-return]


_ROPE = Rope("neighbours", is_used="use_rope")
_DENSE = Mlp("feed_forward", activation="activation_fn")
_MIXTURE = Called("the router scales the experts' inputs", "feed_forward", run=_mixture)


class Llama4(Architecture):
    model_type, folder = "llama4_text", "llama4"
    gguf_name = "llama4"
    layer_class = "Llama4TextDecoderLayer"
    rope_base = 500_000.0

    def layer(self, module: Any) -> Layer:
        has_norm = hasattr(module.self_attn, "qk_norm")
        rope = replace(_ROPE, norm=Norm("qk_norm")) if has_norm else _ROPE
        attention = Attention(rope=rope, query_scale=_temperature)
        return Layer(attention=attention, feed_forward=_MIXTURE if module.is_moe_layer else _DENSE)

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
