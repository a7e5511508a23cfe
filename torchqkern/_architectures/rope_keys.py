"""transformers' `rope_parameters`, as a GGUF file's keys and tensors: the inverse of rope.py."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_KINDS = ("default", "linear", "yarn", "llama3", "longrope")


def _llama3(rope: dict[str, Any], width: int) -> Tensor:
    """Frequencies that make few turns in the original context are divided, and many not at all."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, width, 2, device="cpu").double() / width)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).float()


def _yarn(rope: dict[str, Any], factor: float, log_multiplier: float) -> dict[str, Any]:
    """llama.cpp derives the magnitude from the factor, and follows only `attn_factor` beyond it."""
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    beyond = (rope.get("attention_factor") or magnitude) * (1 + growth * log_multiplier)
    beyond /= 1 + growth
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": None if math.isclose(beyond, 1, rel_tol=1e-6) else beyond,
        "rope.scaling.yarn_log_multiplier": log_multiplier or None,
        "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
    }


def _listed(rope: dict[str, Any], factor: float, takes_one_list: bool) -> dict[str, Any]:
    growth = math.log(max(factor, 1)) / math.log(rope["original_max_position_embeddings"])
    magnitude = float(rope.get("attention_factor") or math.sqrt(1 + growth))
    short, long = (
        torch.tensor(rope[f"{length}_factor"], dtype=torch.float32, device="cpu")
        for length in ("short", "long")
    )
    keys: dict[str, Any] = {"rope.scaling.attn_factor": None if magnitude == 1 else magnitude}
    if takes_one_list and torch.equal(short, long):
        return keys | {"rope_freqs.weight": short}
    lists = {"rope_factors_long.weight": long, "rope_factors_short.weight": short}
    return keys | lists | {"rope.scaling.type": "longrope"}


def rope_keys(
    config: Any, head_dim: int, log_multiplier: float = 0.0, takes_one_list: bool = True
) -> dict[str, Any]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    sliding = config.rope_parameters.get("sliding_attention")
    kind, width = rope.get("rope_type", "default"), head_dim * rope.get("partial_rotary_factor", 1)
    if kind not in _KINDS:
        raise ValueError(f"GGUF has no {kind} RoPE; rope_type must be one of {', '.join(_KINDS)}")
    original = rope.get("original_max_position_embeddings")
    keys = {
        "rope.dimension_count": int(width),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": sliding and float(sliding["rope_theta"]),
        "rope.scaling.original_context_length": original,
    }
    factor = float(rope.get("factor") or config.max_position_embeddings / (original or 1))
    if kind == "linear":
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
    if kind == "llama3":
        return keys | {"rope_freqs.weight": _llama3(rope, int(width))}
    if kind == "yarn":
        return keys | _yarn(rope, factor, log_multiplier)
    return keys | (_listed(rope, factor, takes_one_list) if kind == "longrope" else {})
