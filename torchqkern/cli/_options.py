"""The kinds of values that options take, and the options that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchqkern._formats import KV, kv_name, lookup
from torchqkern._weights.mixes import MIXES, recipe_name
from torchqkern.cli import _devices

T = TypeVar("T")
Kind = Callable[[str], T]

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_DTYPE_ALIASES = {"bfloat16": "bf16", "float32": "f32", "fp32": "f32"}
_DTYPE_ALIASES |= {"float16": "f16", "fp16": "f16"}
AS_STORED = "none"
UBATCH = 512
_MOST_THREADS = 1024
_LONGEST_RANGE = 1000


def integer(least: int, most: int = 2**31 - 1) -> Kind[int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, got {text!r}"
            )
        return int(text)

    return parse


def number(least: float, most: float) -> Kind[float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(
                f"must be a number from {least:g} to {most:g}, got {text!r}"
            )
        return value

    return parse


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmg])(i?b)?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(
            f"must be a size with a unit, such as 512M, 1.5GiB or 200MB; got {text!r}"
        )
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** (1 + "kmg".index(match[2])))


def name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def dtype(text: str) -> str:
    canonical = _DTYPE_ALIASES.get(text.lower(), text.lower())
    if canonical not in DTYPES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(DTYPES)}; got {text!r}")
    return canonical


def weight_format(text: str) -> str:
    try:
        format = lookup(text)
        format.check_encoder()
        return format.name
    except ValueError as error:
        hint = f", which is a mix of formats around {text[:4].lower()}" * (text.lower() in MIXES)
        raise argparse.ArgumentTypeError(str(error).removeprefix("format ") + hint) from None


def format_or_mix(text: str) -> str:
    try:
        name = recipe_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("format ")) from None
    return name if name in MIXES else weight_format(name)


def _format_or_none(text: str) -> str:
    return AS_STORED if text.lower() == AS_STORED else format_or_mix(text)


def _cache_type(text: str) -> str:
    try:
        return kv_name(text, "type")
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(KV)}; got {text!r}") from None


def _expanded(text: str) -> list[str]:
    """llama-bench's ranges: first-last, first-last+step and first-last*factor."""
    match = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})(?:([+*])([0-9]{1,9}))?", text)
    if match is None:
        return [text]
    values, last, step = [int(match[1])], int(match[2]), int(match[4] or 1)
    while values[-1] <= last and len(values) <= _LONGEST_RANGE:
        values.append(values[-1] * step if match[3] == "*" else values[-1] + step)
    if len(values) == 1 or values[-1] <= last:
        raise argparse.ArgumentTypeError(
            f"a range must rise to its end in at most {_LONGEST_RANGE} steps, got {text!r}"
        )
    return list(map(str, values[:-1]))


def add_list(parser: Any, *flags: str, type: Kind[Any], **options: Any) -> None:
    """An option that takes values separated by commas, and may be repeated. It has no default."""

    def parse(text: str) -> list[Any]:
        return [type(value) for part in text.split(",") for value in _expanded(part.strip())]

    parser.add_argument(*flags, type=parse, action="extend", **options)


def _threads(text: str) -> int:
    if text == "-1":
        usable = getattr(os, "sched_getaffinity", None)
        return len(usable(0)) if usable else os.cpu_count() or 1
    try:
        return integer(1, _MOST_THREADS)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}; -1 takes every CPU") from None


def _gpu_layers(text: str) -> int:
    """Below 0 is all of them."""
    return -1 if text in ("all", "auto") else integer(-2)(text)


def pass_size(ubatch: int, batch: int | None) -> int:
    """As in llama.cpp, a forward pass is within both."""
    return min(ubatch, batch or ubatch)


def threads_option() -> dict[str, Any]:
    count = torch.get_num_threads()
    text = f"-1 takes every CPU (default: {count})"
    return {"type": _threads, "default": count, "metavar": "N", "help": text}


def add_model_options(parser: argparse.ArgumentParser, lists: bool = False) -> None:
    """With `lists`, each option takes several values, and is None unless it is given."""
    group = parser.add_argument_group("the model and how it runs")

    def add(*flags: str, default: Any = None, **options: Any) -> None:
        if lists:
            add_list(group, *flags, **options)
        else:
            group.add_argument(*flags, default=default, **options)

    add("-m", "--model", type=name, help="a GGUF file, a transformers folder or a hub name")
    group.add_argument(
        "-hf",
        "--hf-repo",
        type=name,
        metavar="REPO[:QUANT]",
        help="a hub repository of GGUF files, and which to take (default: Q4_K_M)",
    )
    add("-hff", "--hf-file", type=name, metavar="FILE", help="a GGUF file in --hf-repo")
    add(
        "--format",
        type=_format_or_none,
        default=AS_STORED,
        help=f"quantize a float model as it loads, such as to q4_k_m or fp6 (default: {AS_STORED})",
    )
    add(
        "-dev",
        "--device",
        type=_devices.parse,
        help=f"{_devices.NAMES} (default: the first CUDA GPU that can be used, or else the CPU)",
    )
    add(
        "-ngl",
        "--n-gpu-layers",
        "--gpu-layers",
        type=_gpu_layers,
        metavar="N",
        help="0 runs on the CPU; all, auto or at least the model's layers, on --device",
    )
    group.add_argument(
        "-cmoe",
        "--cpu-moe",
        action="store_true",
        help="keep the experts of an MoE model on the CPU, and the rest on --device",
    )
    add(
        "--dtype",
        type=dtype,
        help="of activations: bf16, f32 or f16 (default: bf16, or f16 on a GPU without it)",
    )
    for letter, what in (("k", "keys"), ("v", "values")):
        add(
            f"-ct{letter}",
            f"--cache-type-{letter}",
            type=_cache_type,
            metavar="TYPE",
            help=f"of cached {what}: {', '.join(KV)} (default: --dtype)",
        )
    add("-t", "--threads", **threads_option())
    add("-b", "--batch-size", type=integer(1), metavar="N", help="a limit on --ubatch-size")
    add(
        "-ub",
        "--ubatch-size",
        type=integer(1),
        default=UBATCH,
        metavar="N",
        help=f"the most tokens in one forward pass (default: {UBATCH})",
    )
    group.add_argument(
        "--no-optimize",
        dest="optimize",
        action="store_false",
        help="run transformers' own layers, without torchqkern.hf.optimize_",
    )
