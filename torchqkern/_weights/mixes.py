"""llama.cpp's named mixes: which format each tensor of a GGUF file gets.

The choices are those of `llama-quantize`, by llama.cpp's src/llama-quant.cpp.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torchqkern._formats import lookup

# llama.cpp calls q2_k_m "Q2_K", which here is the format alone.
MIXES = (
    *("q2_k_s", "q2_k_m", "q3_k_s", "q3_k_m", "q3_k_l"),
    *("q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"),
)
# For rows that are no multiple of 256.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_EMBEDDINGS = ("token_embd", "per_layer_token_embd")


def recipe_name(name: str) -> str:
    """That of the mix or the format with this name or alias, in any case."""
    if isinstance(name, str) and name.lower() in MIXES:
        return name.lower()
    try:
        return lookup(name).name
    except ValueError as error:
        raise ValueError(f"{error}. The mixes are {', '.join(MIXES)}") from None


def main_format(name: str) -> str:
    """Of a mix, or of a format."""
    return name[:4] if name in MIXES else name


@dataclass(frozen=True)
class Traits:
    """What the choices depend on, beside the tensors' names."""

    layers: int
    experts: int
    heads_per_key: int
    is_70b: bool
    is_tied: bool


def _is_sensitive(index: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _values(mix: str, traits: Traits, index: int, count: int) -> str | None:
    if traits.experts == 8:
        return "q8_0"
    is_shared, finest = traits.heads_per_key >= 4, "q6_k" if _is_sensitive(index, count) else None
    format = {
        "q2_k_s": "q4_k" if is_shared else None,
        "q2_k_m": "q4_k" if is_shared else "q3_k",
        "q3_k_m": "q5_k" if index < 2 else "q4_k",
        "q3_k_l": "q5_k",
        "q4_k_s": "q5_k" if index < 4 else None,
        "q4_k_m": finest,
        "q5_k_m": finest,
    }.get(mix)
    return "q5_k" if traits.is_70b and (format or main_format(mix)) in ("q3_k", "q4_k") else format


def _down(mix: str, layer: int, layers: int) -> str | None:
    is_early, finest = layer < layers // 8, "q6_k" if _is_sensitive(layer, layers) else None
    return {
        "q2_k_s": "q4_k" if is_early else None,
        "q2_k_m": "q3_k",
        "q3_k_m": "q5_k" if layer < layers // 16 else "q4_k",
        "q3_k_l": "q5_k",
        "q4_k_s": "q5_k" if is_early else None,
        "q4_k_m": finest,
        "q5_k_m": finest,
    }.get(mix)


def _attention_output(mix: str, traits: Traits) -> str | None:
    if traits.experts == 8:
        return "q5_k" if mix in ("q2_k_m", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m") else None
    return {"q2_k_m": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(mix)


def choose(
    mix: str, traits: Traits, tensors: Iterable[tuple[int, str]]
) -> dict[tuple[int, str], str]:
    """For each (layer, tensor), such as (3, "attn_v"); the layer of "output" is -1."""
    ordered = sorted(set(tensors))
    values = [key for key in ordered if key[1] in _VALUES]
    formats = {}
    for layer, tensor in ordered:
        format = None
        if tensor == "output" or (tensor in _EMBEDDINGS and traits.is_tied):
            format = "q6_k"
        elif tensor in _VALUES:
            format = _values(mix, traits, values.index((layer, tensor)), len(values))
        elif tensor == "attn_k" and traits.experts == 8:
            format = "q8_0"
        elif tensor.startswith("ffn_down"):
            format = _down(mix, layer, traits.layers)
        elif tensor == "attn_output":
            format = _attention_output(mix, traits)
        formats[layer, tensor] = format or main_format(mix)
    return formats
