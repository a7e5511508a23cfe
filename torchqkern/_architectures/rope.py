"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

# Each holds one divisor for every frequency. Llama 3 has the first, and Phi-3 the other two.
_FIXED, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_SCALINGS = ("none", "linear", "yarn", "longrope")


def original_context(s: Settings) -> int:
    key = "rope.scaling.original_context_length"
    return s.size(key) if s.get(key, int, 0) else s.size("context_length")


def _magnitude(s: Settings) -> float:
    """llama.cpp multiplies every cosine and sine by this, under any scaling."""
    return s.positive("rope.scaling.attn_factor", 1.0)


def _divisors(s: Settings, name: str, width: int, factor: float) -> list[float]:
    divisors = s.floats(name, width // 2)
    if not all(0 < divisor < math.inf for divisor in divisors):
        raise s.file.inconsistent(f"{name} must hold positive numbers")
    return [divisor * factor for divisor in divisors]


def listed(s: Settings, short: list[float], long: list[float]) -> dict[str, Any]:
    """LongRoPE is transformers' one way to take a list of divisors, or a magnitude."""
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(s.size("context_length") / original_context(s), 1.0),
        "original_max_position_embeddings": original_context(s),
        "attention_factor": _magnitude(s),
    }


def linear(s: Settings, width: int, factor: float = 1.0) -> dict[str, Any]:
    if _magnitude(s) != 1:
        return listed(s, [factor] * (width // 2), [factor] * (width // 2))
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(s: Settings, factor: float, log_multiplier: float) -> dict[str, Any]:
    s.also_spelled("rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor")  # Ollama's
    s.also_spelled("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast")
    s.also_spelled("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow")
    for key, usual in [("yarn_log_multiplier", log_multiplier), ("yarn_ext_factor", 1.0)]:
        if s.get(f"rope.scaling.{key}", float, usual) != usual:
            raise s.refusal(f"rope.scaling.{key}", f"it must be {usual}")
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = (1 + growth) / (1 + growth * log_multiplier)
    magnitude = s.positive("rope.scaling.yarn_attn_factor", magnitude)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(s),
        "attention_factor": magnitude * _magnitude(s),
        "beta_fast": s.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": s.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": s.get("rope.scaling.yarn_truncate", bool, True),
    }


def scaling(
    s: Settings, width: int, default_factor: float = 1.0, log_multiplier: float = 0.0
) -> dict[str, Any]:
    """All but the base, for `width` features of each head.

    `log_multiplier` is YaRN's `mscale_all_dim`, from a family that has one.
    """
    kind = s.get("rope.scaling.type", str, "linear")
    if kind not in _SCALINGS:
        raise s.refusal("rope.scaling.type", f"it must be one of {', '.join(_SCALINGS)}")
    factor = s.get("rope.scaling.factor", float, s.get("rope.scale_linear", float, default_factor))
    factor = factor if factor and kind != "none" else 1.0
    s.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    if kind == "yarn":
        return _yarn(s, factor, log_multiplier)
    s.ignore("rope.scaling.yarn_*")
    if _FIXED in s.file.tensors:
        return listed(s, *(_divisors(s, _FIXED, width, factor) for _ in range(2)))
    if kind == "longrope" or _SHORT in s.file.tensors:
        return listed(s, *(_divisors(s, name, width, factor) for name in (_SHORT, _LONG)))
    return linear(s, width, factor)


def partial_width(s: Settings, head_dim: int) -> int:
    """For a model whose RoPE may turn only the first features of each head."""
    width = s.size("rope.dimension_count", head_dim)
    if width > head_dim or width % 2:
        raise s.refusal("rope.dimension_count", f"it must be even, and at most {head_dim}")
    return width


def fraction(width: int, head_dim: int) -> dict[str, Any]:
    exact = int(width / head_dim * head_dim) == width  # transformers rounds this product down
    return {"partial_rotary_factor": (width + 0.5 * (not exact)) / head_dim}
