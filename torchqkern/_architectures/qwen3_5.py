"""The text model of Qwen3.5 and later: a few layers of gated attention among Gated DeltaNets."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures import rope
from torchqkern._architectures.base import Architecture, Options, Shapes, has_bias, main_layers
from torchqkern._architectures.layer import (
    Attention,
    DeltaRule,
    Layer,
    Mixer,
    Mlp,
    Norm,
    Recurrence,
)
from torchqkern._architectures.transforms import (
    Decay,
    Share,
    Shifted,
    TiledColumns,
    TiledRows,
    Transform,
)

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings


def _norm(module: str) -> Norm:
    return Norm(module, eps="eps", offset=1)


LAYER = Layer(
    before_attention=_norm("input_layernorm"),
    attention=Attention(query_norm=_norm("q_norm"), key_norm=_norm("k_norm"), is_gated=True),
    before_feed_forward=_norm("post_attention_layernorm"),
)
_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_DELTA_NET = Recurrence(_PROJECTIONS, "conv1d", "activation", rule=DeltaRule())
_RECURRENT = replace(LAYER, mixer=Mixer("linear_attn", _DELTA_NET))


def _are_recurrent(s: Settings) -> list[bool]:
    key, interval = "attention.recurrent_layers", s.size("full_attention_interval", 4)
    if key in s:
        return [bool(flag) for flag in s.per_layer(key)[: main_layers(s)]]
    return [(layer + 1) % interval != 0 for layer in range(main_layers(s))]


def _delta_net(s: Settings, recurrent: list[bool]) -> Options:
    key_heads, value_heads = s.size("ssm.group_count"), s.size("ssm.time_step_rank")
    inner = s.size("ssm.inner_size")
    if value_heads % key_heads or inner % value_heads:
        raise s.file.inconsistent(
            f"its {value_heads:,} value heads (ssm.time_step_rank) must divide its ssm.inner_size "
            f"of {inner:,}, and be a multiple of its {key_heads:,} key heads (ssm.group_count)"
        )
    for name in (f"blk.{layer}.ssm_a" for layer, flag in enumerate(recurrent) if flag):
        if not all(rate <= 0 for rate in s.floats(name, value_heads)):
            raise s.file.inconsistent(f"{name} must hold no positive number, since it is a decay")
    return {
        "linear_conv_kernel_dim": s.size("ssm.conv_kernel"),
        "linear_key_head_dim": s.size("ssm.state_size"),
        "linear_value_head_dim": inner // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _sections(s: Settings, pairs: int) -> list[int]:
    """Time, height and width take turns among RoPE's pairs, and text has one position for all."""
    key = "rope.dimension_sections"
    if key not in s:
        return [11, 11, 10]
    sections = s.get(key, list)
    if len(sections) == 4 and all(type(n) is int and n >= 0 for n in sections) and any(sections):
        places = (pair % sum(sections) for pair in range(pairs))
        if all(place < 3 * sections[place % 3] for place in places):
            return sections[:3]  # type: ignore[no-any-return]
    raise s.refusal(key, f"it must be four counts, whose first three cover all {pairs} pairs")


def in_order(tensor: str, sizes: dict[str, int], part: str) -> list[Share]:
    """Where `part` is, if it is one of those that follow each other in `tensor`."""
    if part not in sizes:
        return []
    first = sum(list(sizes.values())[: list(sizes).index(part)])
    return [Share(tensor, sum(sizes.values()), slice(first, first + sizes[part]))]


class Qwen3_5(Architecture):
    model_type, folder = "qwen3_5_text", "qwen3_5"
    gguf_name = "qwen35"
    layer_class = "Qwen3_5DecoderLayer"
    sharded: ClassVar = {"Qwen3_5Attention": LAYER.attention, "Qwen3_5MLP": Mlp()}
    tensor_names: ClassVar = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
    rope_base = 10_000_000.0

    def layer(self, module: Any) -> Layer:
        return _RECURRENT if module.block_type == "linear_attention" else LAYER

    def tiles(self, config: Any) -> tuple[int, int]:
        """The file's value heads are this many runs, each with one for every key head."""
        keys = config.linear_num_key_heads
        return config.linear_num_value_heads // keys, keys

    def transform(self, tensor: str, config: Any) -> Transform:
        tiles = self.tiles(config)
        if tensor.endswith("_norm"):
            return Transform() if tensor == "ssm_norm" else Shifted(1)
        if tensor in ("attn_qkv", "ssm_conv1d"):  # queries and keys come first, and stay
            return TiledRows(tiles, 2 * config.linear_num_key_heads * config.linear_key_head_dim)
        if tensor in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
            return TiledRows(tiles)
        return {"ssm_a": Decay(TiledRows(tiles)), "ssm_out": TiledColumns(tiles)}.get(
            tensor, Transform()
        )

    def shares(self, tensor: str, config: Any) -> list[Share]:
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        heads = {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys}
        values = config.linear_num_value_heads * config.linear_value_head_dim
        qkv = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        joined = {
            "attn_qkv": {part: count * config.head_dim for part, count in heads.items()},
            "attn_qkv_gate": {"attn_qkv": qkv, "attn_gate": values},
            "ssm_beta_alpha": dict.fromkeys(
                ("ssm_beta", "ssm_alpha"), config.linear_num_value_heads
            ),
        }
        return [share for name, sizes in joined.items() for share in in_order(name, sizes, tensor)]

    def options(self, s: Settings) -> Options:
        options, recurrent = super().options(s), _are_recurrent(s)
        return (
            options
            | _delta_net(s, recurrent)
            | {
                "num_hidden_layers": len(recurrent),
                "layer_types": ["linear_attention" if x else "full_attention" for x in recurrent],
                "attention_bias": has_bias(s, "attn"),
            }
        )

    def first_attention(self, s: Settings) -> int:
        if all(recurrent := _are_recurrent(s)):
            raise s.file.unsupported("none of its layers has attention")
        return recurrent.index(False)

    def rope_width(self, s: Settings) -> int:
        return rope.partial_width(s, self.head_dim(s))

    def rope(self, s: Settings) -> Options:
        width = self.rope_width(s)
        sections = {"mrope_section": _sections(s, width // 2)}
        return super().rope(s) | rope.fraction(width, self.head_dim(s)) | sections

    def keys(self, config: Any, shapes: Shapes) -> Options:
        recurrent = [kind == "linear_attention" for kind in config.layer_types]
        interval = [*recurrent, False].index(False) + 1
        is_regular = recurrent == [(layer + 1) % interval != 0 for layer in range(len(recurrent))]
        return super().keys(config, shapes) | {
            "full_attention_interval": interval,
            "attention.recurrent_layers": None if is_regular else recurrent,
            "rope.dimension_sections": [
                *config.rope_parameters.get("mrope_section", [11, 11, 10]),
                0,
            ],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
