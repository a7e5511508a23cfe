"""Reads a request's settings. Each is followed or refused; a ValueError is answered with 400."""

import argparse
import json
from typing import Any

_MOST = 2**31 - 1
# A field: its option on the command line, its type, and its range.
_NUMBERS: dict[str, tuple[str, type, float, float]] = {
    "temperature": ("temp", float, 0, 100),
    "top_k": ("top_k", int, -1, _MOST),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "repeat_penalty": ("repeat_penalty", float, 0.01, 100),
    "repeat_last_n": ("repeat_last_n", int, -1, _MOST),
    "frequency_penalty": ("frequency_penalty", float, -2, 2),
    "presence_penalty": ("presence_penalty", float, -2, 2),
    "seed": ("seed", int, -1, 2**63 - 1),
}
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_TYPES: dict[str, tuple[type, str]] = {
    "model": (str, "a string"),
    "stream": (bool, "true or false"),
    "ignore_eos": (bool, "true or false"),
    "messages": (list, "a list"),
    "tools": (list, "a list"),
    "prompt": (str, "a string"),
    "instructions": (str, "a string"),
    **dict.fromkeys(["stream_options", "chat_template_kwargs", "logit_bias"], (dict, "an object")),
}
_FOLLOWED = {*_NUMBERS, *_LIMITS, *_TYPES, "stop", "input"}
# They say nothing of the answer.
_IDLE = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "store"}
# The one value that asks for what the server does anyway.
_USUAL: dict[str, Any] = {
    **{"n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False},
    **{"tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled"},
    **{"response_format": {"type": "text"}, "text": {"format": {"type": "text"}}},
    **{"modalities": ["text"], "include": [], "background": False, "suffix": ""},
}
_MOST_STOPS, _LONGEST_STOP = 16, 256


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    if type(value) not in (int, kind) or not least <= value <= most:
        what = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {what} from {least} to {most}, got {value!r:.40}")
    return kind(value)


def check(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if value is None or name in _IDLE:
            continue
        if name in _USUAL:
            if json.dumps(value) != (usual := json.dumps(_USUAL[name])):
                raise ValueError(f"{name} can only be {usual} here, got {value!r:.40}")
        elif name not in _FOLLOWED:
            raise ValueError(f"this server does not take the field {name!r:.40}")
        elif name in _TYPES and type(value) is not _TYPES[name][0]:
            raise ValueError(f"{name} must be {_TYPES[name][1]}, got {value!r:.40}")


def _stops(value: Any) -> list[str]:
    stops = [value] if isinstance(value, str) else [] if value is None else value
    if not (
        isinstance(stops, list)
        and len(stops) <= _MOST_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)
    ):
        raise ValueError(
            f"stop must be a string of 1 to {_LONGEST_STOP} characters, or a list of at most "
            f"{_MOST_STOPS} such; got {value!r:.40}"
        )
    return stops


def _bias(given: dict[str, Any], vocabulary: int) -> dict[int, float]:
    bias = {}
    for key, value in given.items():
        token = int(key) if key.isdecimal() and len(key) < 20 else key
        token = _number("each key of logit_bias", token, int, 0, vocabulary - 1)
        bias[token] = _number("each value of logit_bias", value, float, -100, 100)
    return bias


def settings(body: dict[str, Any], defaults: argparse.Namespace, vocabulary: int) -> dict[str, Any]:
    """For Engine's methods that generate."""
    given = {name: value for name, value in body.items() if value is not None}
    sampling = vars(defaults) | {"frequency_penalty": 0.0, "presence_penalty": 0.0}
    for name in given.keys() & _NUMBERS:
        option, *allowed = _NUMBERS[name]
        sampling[option] = _number(name, given[name], *allowed)  # type: ignore[arg-type]
    sampling["ignore_eos"] = given.get("ignore_eos", defaults.ignore_eos)
    sampling["logit_bias"] = _bias(given.get("logit_bias", {}), vocabulary)
    limits = [_number(name, given[name], int, 1, _MOST) for name in _LIMITS if name in given]
    return {
        "max_new_tokens": min(limits, default=None),
        "stop": _stops(given.get("stop")),
        "sampling": argparse.Namespace(**sampling),
    }
