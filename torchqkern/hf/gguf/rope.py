"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

import math
from typing import Any

import torch

from torchqkern._gguf.file import is_float
from torchqkern.hf.gguf.settings import Settings

# Each holds one divisor for every frequency. Llama 3 has the first, and Phi-3 the other two.
FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_SCALINGS = ("none", "linear", "yarn", "longrope")


def _factors(s: Settings, name: str, count: int, scale: float) -> list[float]:
    if s.shape(name) != (count,) or not is_float(s.file.tensors[name].type):
        raise s.file.inconsistent(f"{name} must hold {count} floats, got shape {s.shape(name)}")
    factors = s.file.read(name).floats(torch.float32).tolist()
    if not all(0 < factor < math.inf for factor in factors):
        raise s.file.inconsistent(f"{name} must hold positive numbers")
    return [factor * scale for factor in factors]


def _yarn(s: Settings, factor: float, original: int) -> dict[str, Any]:
    for key, usual in [("yarn_log_multiplier", 0.0), ("yarn_ext_factor", 1.0)]:
        if s.get(f"rope.scaling.{key}", float, usual) != usual:
            raise ValueError(f"{s.file.path} sets rope.scaling.{key}, which cannot be loaded")
    magnitude = s.positive("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": magnitude * s.positive("rope.scaling.attn_factor", 1.0),
        "beta_fast": s.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": s.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": s.get("rope.scaling.yarn_truncate", bool, True),
    }


def rope_parameters(s: Settings) -> dict[str, Any]:
    head_dim = s.head_dim()
    width = s.size("rope.dimension_count", head_dim)
    parameters: dict[str, Any] = {"rope_theta": s.positive("rope.freq_base", 10000.0)}
    if s.architecture == "phi3" and width <= head_dim and width % 2 == 0:
        # transformers rounds the product with head_dim down.
        exact = int(width / head_dim * head_dim) == width
        parameters["partial_rotary_factor"] = (width + 0.5 * (not exact)) / head_dim
    elif width != head_dim:
        raise s.file.inconsistent(f"it rotates {width:,} dimensions of heads of {head_dim}")

    scaling = s.get("rope.scaling.type", str, "linear")
    if scaling not in _SCALINGS:
        raise s.file.inconsistent(
            f"its RoPE scaling must be one of {', '.join(_SCALINGS)}, got {scaling!r:.40}"
        )
    factor = s.get("rope.scaling.factor", float, s.get("rope.scale_linear", float, 0.0))
    factor = factor if factor and scaling != "none" else 1.0
    context = s.size("context_length")
    original = s.size("rope.scaling.original_context_length", context)
    fixed, short, long = FACTOR_TENSORS
    has_factors = any(name in s.file.tensors for name in FACTOR_TENSORS)

    if scaling == "yarn":
        if has_factors:
            raise s.file.inconsistent("it has both YaRN scaling and a tensor of RoPE factors")
        return parameters | _yarn(s, factor, original)
    if has_factors or scaling == "longrope":
        if fixed in s.file.tensors:  # "longrope" is transformers' one way to take such a list
            short = long = fixed
        return parameters | {
            "rope_type": "longrope",
            "short_factor": _factors(s, short, width // 2, factor),
            "long_factor": _factors(s, long, width // 2, factor),
            "factor": max(context / original, 1.0),
            "original_max_position_embeddings": original,
            "attention_factor": s.positive("rope.scaling.attn_factor", 1.0),
        }
    if factor != 1:
        return parameters | {"rope_type": "linear", "factor": factor}
    return parameters | {"rope_type": "default"}
