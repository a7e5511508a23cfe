"""The text model of Gemma 4.

Its layers that see the whole context have larger heads, and may take their keys as values. The
small models give each layer an embedding of its own, and their last layers have no keys at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from torchqkern._architectures.base import (
    Architecture,
    Options,
    Shapes,
    layer_types,
    routing,
    size_keys,
)
from torchqkern._architectures.layer import Attention, Called, Layer, Norm

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_FULL, _SLIDING = "full_attention", "sliding_attention"
_KV_HEADS, _SHARED = "attention.head_count_kv", "attention.shared_kv_layers"
_UNTURNED = 1e20  # the converter stops a pair of RoPE by dividing its frequency by more than this


def _finish(layer: Any, x: Tensor, per_layer_input: Tensor | None = None, **_: Any) -> Tensor:
    if layer.hidden_size_per_layer_input:
        gated = layer.act_fn(layer.per_layer_input_gate(x)) * per_layer_input
        x = x + layer.post_per_layer_input_norm(layer.per_layer_projection(gated))
    return x.mul_(layer.layer_scalar)


def _beside_experts(parts: Mapping[str, Any], x: Tensor) -> Tensor:
    dense = parts["post_feedforward_layernorm_1"](
        parts["mlp"](parts["pre_feedforward_layernorm"](x))
    )
    tokens = x.flatten(0, 1)
    _, shares, ids = parts["router"](tokens)
    routed = parts["experts"](parts["pre_feedforward_layernorm_2"](tokens), ids, shares)
    return dense + parts["post_feedforward_layernorm_2"](routed.view_as(x))  # type: ignore[no-any-return]


def _attention(module: Any) -> Attention:
    queries = Attention(projections=("q_proj",), query_norm=Norm("q_norm"))
    if getattr(module, "is_kv_shared_layer", False):
        return replace(queries, shared_kv="takes")
    values = "k_proj" if getattr(module, "v_proj", None) is None else "v_proj"
    return replace(
        queries,
        projections=("q_proj", "k_proj", values),
        key_norm=Norm("k_norm"),
        value_norm=Norm("v_norm"),
        shared_kv="gives" if getattr(module, "store_full_length_kv", False) else None,
    )


_LAYER = Layer(
    after_attention=Norm("post_attention_layernorm"),
    before_feed_forward=Norm("pre_feedforward_layernorm"),
    after_feed_forward=Norm("post_feedforward_layernorm"),
    finish=_finish,
)


def _types(s: Settings) -> list[str]:
    types = layer_types(s, s.size("attention.sliding_window"), period=6)
    if types[0] != _SLIDING or types[-1] != _FULL:
        raise s.file.unsupported(
            "by its attention.sliding_window_pattern, its first layer must slide and its last not"
        )
    return types


def _of_layers(s: Settings, key: str, layers: list[int]) -> int:
    """The value, of a key that may have one for each layer, on which these layers agree."""
    if not s.is_list(key):
        return s.size(key)
    values = s.per_layer(key)
    value, *others = {values[layer] for layer in layers}
    if others or type(value) is not int or value <= 0:
        raise s.refusal(key, "layers of one kind must all have the same positive number")
    return value


def _layers_of(s: Settings, kind: str) -> list[int]:
    return [layer for layer, each in enumerate(_types(s)) if each == kind]


def _first_without_keys(s: Settings) -> int:
    types, shared = _types(s), s.get(_SHARED, int, 0)
    if not 0 <= shared < len(types) or len(set(types[: len(types) - shared])) < 2:
        raise s.refusal(_SHARED, "a layer of each kind must be left with keys of its own")
    return len(types) - shared


def _experts(s: Settings) -> Options:
    if "blk.0.ffn_gate_inp.weight" not in s.file.tensors:
        return {}
    options = routing(s, "num_experts")
    options["top_k_experts"] = options.pop("num_experts_per_tok")
    width = s.shape("blk.0.ffn_down_exps.weight")[-1]
    return options | {"enable_moe_block": True, "moe_intermediate_size": width}


class Gemma4(Architecture):
    """Its `head_dim`, `kv_heads` and `mlp_width` are those of the first layer, which slides."""

    model_type, folder = "gemma4_text", "gemma4"
    gguf_name = "gemma4"
    layer_class = "Gemma4TextDecoderLayer"
    tensor_names: ClassVar = {
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    rope_base = 1_000_000.0
    norm_eps = 1e-6

    def layer(self, module: Any) -> Layer:
        layer = replace(_LAYER, attention=_attention(module.self_attn))
        if not module.enable_moe_block:
            return layer
        block = Called("the experts run beside a dense block", run=_beside_experts)
        return replace(layer, before_feed_forward=None, feed_forward=block)

    def _head_dim_of(self, s: Settings, kind: str) -> int:
        end, heads = "_swa" * (kind == _SLIDING), s.size("attention.head_count")
        size = s.size(f"attention.key_length{end}")
        output = f"blk.{_layers_of(s, kind)[0]}.attn_output.weight"
        if heads * size != s.shape(output)[-1] or size % 2:
            raise s.refusal(
                f"attention.key_length{end}",
                f"it must be even, and {heads:,} such heads must make the columns of {output}",
            )
        for key in (f"attention.value_length{end}", f"rope.dimension_count{end}"):
            if s.size(key, size) != size:
                raise s.refusal(key, f"it must be the size of a head, {size}")
        return size

    def _kv_heads_of(self, s: Settings, kind: str) -> int:
        heads = s.size("attention.head_count")
        count = _of_layers(s, _KV_HEADS, _layers_of(s, kind)) if _KV_HEADS in s else heads
        if heads % count:
            raise s.refusal(_KV_HEADS, f"each must divide the {heads:,} heads")
        return count

    def head_dim(self, s: Settings) -> int:
        return self._head_dim_of(s, _SLIDING)

    def rope_width(self, s: Settings) -> int:
        return self.head_dim(s)

    def kv_heads(self, s: Settings) -> int:
        return self._kv_heads_of(s, _SLIDING)

    def mlp_width(self, s: Settings) -> int:
        return _of_layers(s, "feed_forward_length", list(range(_first_without_keys(s))))

    def _sharing(self, s: Settings) -> Options:
        shared = list(range(_first_without_keys(s), s.size("block_count")))
        # Some files have keys and values in these layers too, which nothing uses.
        parts = ("attn_k", "attn_v", "attn_k_norm")
        s.used_tensors.update(f"blk.{layer}.{part}.weight" for layer in shared for part in parts)
        usual = self.mlp_width(s)
        width = _of_layers(s, "feed_forward_length", shared) if shared else usual
        if width not in (usual, 2 * usual):
            raise s.refusal("feed_forward_length", "the last layers' must be the same, or double")
        return {"num_kv_shared_layers": len(shared), "use_double_wide_mlp": width != usual}

    def options(self, s: Settings) -> Options:
        options, full = super().options(s), _layers_of(s, _FULL)
        sizes = {
            "head_dim": self._head_dim_of(s, _FULL),
            "num_key_value_heads": self._kv_heads_of(s, _FULL),
        }
        if fused := next((name for name in s.file.tensors if ".attn_qkv." in name), None):
            raise s.file.unsupported(f"its {fused} joins projections that must be apart in Gemma 4")
        own = "embedding_length_per_layer_input"
        return options | {
            **self._sharing(s),
            **_experts(s),
            "layer_types": _types(s),
            "sliding_window": s.size("attention.sliding_window"),
            "per_layer_config": {layer: dict(sizes) for layer in full},
            "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in s.file.tensors,
            "hidden_size_per_layer_input": s.size(own) if s.get(own, int, 0) else 0,
            "vocab_size_per_layer_input": options["vocab_size"],
            "final_logit_softcapping": s.get("final_logit_softcapping", float, 0.0) or None,
        }

    def rope(self, s: Settings) -> Options:
        """The layers that see the whole context turn only their first pairs."""
        pairs = self._head_dim_of(s, _FULL) // 2
        divisors = s.floats("rope_freqs.weight", pairs)
        turned = divisors.count(1.0)
        if not all(divisor > _UNTURNED for divisor in divisors[turned:]):
            raise s.file.unsupported("its rope_freqs.weight must hold ones, and then only 1e30")
        s.accept("rope.scaling.type", "none")
        exact = int(turned / pairs * (2 * pairs) // 2) == turned  # transformers rounds this down
        return {
            _FULL: {
                "rope_type": "proportional",
                "rope_theta": s.positive("rope.freq_base", self.rope_base),
                "partial_rotary_factor": (turned + 0.5 * (not exact)) / pairs,
            },
            _SLIDING: {
                "rope_type": "default",
                "rope_theta": s.positive("rope.freq_base_swa", 10_000.0),
            },
        }

    def keys(self, config: Any, shapes: Shapes) -> Options:
        layers = range(config.num_hidden_layers)
        own = [config.per_layer_config[layer] for layer in layers]
        full, sliding = (config.rope_parameters[kind] for kind in (_FULL, _SLIDING))
        keys = size_keys(config, shapes) | {
            "feed_forward_length": [shapes[f"blk.{n}.ffn_down.weight"][-1] for n in layers],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "expert_used_count": config.top_k_experts if config.enable_moe_block else None,
            "final_logit_softcapping": float(config.final_logit_softcapping or 0),
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
            _KV_HEADS: [layer.num_key_value_heads for layer in own],
            _SHARED: config.num_kv_shared_layers,
            "rope.freq_base": float(full["rope_theta"]),
            "rope.freq_base_swa": float(sliding["rope_theta"]),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: own[-1].head_dim, f"{key}_swa": own[0].head_dim}
        divisors = torch.full([own[-1].head_dim // 2], 1e30, dtype=torch.float32, device="cpu")
        divisors[: int(full.get("partial_rotary_factor", 1) * own[-1].head_dim // 2)] = 1
        return keys | {"rope_freqs.weight": divisors}
