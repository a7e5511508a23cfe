"""Qwen3-Next's files, which load as Qwen3.5's mixture of experts. The two compute the same.

transformers' Qwen3Next interleaves the rows of attn_qkv and attn_gate in one matrix, and a file
may have those in two formats.
"""

from typing import Any, ClassVar

from torchqkern._architectures.base import Options, Shapes
from torchqkern._architectures.qwen3_5_moe import Qwen3_5Moe
from torchqkern._architectures.transforms import Share


def _by_key_head(tensor: str, sizes: list[int], heads: int, parts: range) -> Share:
    """For a tensor in which each head has its `sizes` rows of all parts, before the next head."""
    stride = sum(sizes)
    rows: list[int] = []
    for part in parts:
        for first in range(sum(sizes[:part]), heads * stride, stride):
            rows += range(first, first + sizes[part])
    return Share(tensor, heads * stride, rows)


class Qwen3Next(Qwen3_5Moe):
    gguf_name = "qwen3next"
    # Of transformers' own Qwen3Next, which can be saved.
    also_saves = "qwen3_next"
    tensor_names: ClassVar = Qwen3_5Moe.tensor_names | {
        "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
        "linear_attn.in_proj_ba.weight": "ssm_ba.weight",
    }

    def tiles(self, config: Any) -> tuple[int, int]:
        return 1, config.linear_num_value_heads

    def shares(self, tensor: str, config: Any) -> list[Share]:
        heads = config.linear_num_key_heads
        group = config.linear_num_value_heads // heads
        qkvz = [config.linear_key_head_dim] * 2 + [group * config.linear_value_head_dim] * 2
        joined = {
            "ssm_beta": ("ssm_ba", [group, group], range(1)),
            "ssm_alpha": ("ssm_ba", [group, group], range(1, 2)),
            "attn_qkv": ("ssm_in", qkvz, range(3)),  # in early files
            "attn_gate": ("ssm_in", qkvz, range(3, 4)),
        }
        if tensor not in joined:
            return super().shares(tensor, config)
        name, sizes, parts = joined[tensor]
        return [_by_key_head(name, sizes, heads, parts)]

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | {"rope.dimension_sections": None}
