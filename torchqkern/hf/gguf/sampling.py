"""The sampler settings that a GGUF file recommends, as options of a `GenerationConfig`."""

import math
import warnings
from typing import Any

from gguf import GGUFValue, GGUFValueType

from torchqkern._gguf import GgufFile

_PREFIX = "general.sampling."
# A key: transformers' name, the type, and the range. Only the command line has a penalty window.
_OPTIONS: dict[str, tuple[str, type, float, float]] = {
    "temp": ("temperature", float, -math.inf, math.inf),
    "top_k": ("top_k", int, -math.inf, math.inf),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repetition_penalty", float, 0.01, 100),
    "penalty_last_n": ("penalty_last_n", int, -1, math.inf),
}
_OF_A_DRAW = ("temperature", "top_k", "top_p", "min_p")
# These tune a sampler that `mirostat` or `xtc_probability` turns on.
_IDLE = ("mirostat_tau", "mirostat_eta", "xtc_threshold")


def _value(key: str, value: Any) -> int | float | None:
    _, kind, least, most = _OPTIONS[key]
    if type(value) not in (int, kind) or not math.isfinite(value) or not least <= value <= most:
        return None
    return value if kind is int else float(f"{value:.7g}")  # 0.6, and not FP32's 0.60000002


def sampling_options(file: GgufFile) -> dict[str, Any]:
    """A setting that cannot be followed gets a warning, since it changes no logit."""
    options: dict[str, Any] = {}
    passed_over = []
    for full, value in file.metadata.items():
        if not full.startswith(_PREFIX):
            continue
        key = full.removeprefix(_PREFIX)
        if key in _OPTIONS and (checked := _value(key, value)) is not None:
            options[_OPTIONS[key][0]] = checked
        elif key in _OPTIONS or (value and key not in _IDLE):
            passed_over.append(f"{full!r:.60} = {value!r:.40}")
    if passed_over:
        warnings.warn(
            f"{file.path} recommends sampler settings that are not followed here: "
            f"{', '.join(passed_over[:8])}",
            stacklevel=4,
        )
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    if options.get("temperature", 1) <= 0:
        return {k: v for k, v in options.items() if k not in _OF_A_DRAW} | {"do_sample": False}
    return options | {"do_sample": True} if options.keys() & _OF_A_DRAW else options


def sampling_keys(generation: Any) -> dict[str, Any]:
    """The inverse of `sampling_options`."""
    return {
        _PREFIX + key: GGUFValue(value, GGUFValueType.INT32) if kind is int else float(value)
        for key, (option, kind, _, _) in _OPTIONS.items()
        if (value := getattr(generation, option, None)) is not None
        and (generation.do_sample or option not in _OF_A_DRAW)
    }
