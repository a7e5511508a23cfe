"""Finds, compiles and launches the shaders."""

import os
import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqkern._formats import GGML, lookup
from torchqkern._formats.source import metal_header

_HERE = Path(__file__).resolve().parent
_CSRC = _HERE.parents[2] / "csrc"
# A wheel holds csrc/mps and csrc/formats in one folder; an editable install reads the originals.
SOURCES = _HERE / "shaders" if (_HERE / "shaders").is_dir() else _CSRC / "mps"

LANES = 32
ELEMENTS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
# As csrc/mps/elements.h has them; 0 is for no tensor.
_TYPE_CODES = {
    dtype: code for code, dtype in enumerate([*ELEMENTS, torch.bool, torch.int32, torch.int64], 1)
}
_MAX_COUNT = 2**31 - 1

# A list of ints reaches the shader as a struct of longs, and a list of floats as one of floats.
Argument = Tensor | list[int] | list[float] | None


def type_code(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _TYPE_CODES[tensor.dtype]


def format_type(name: str) -> str:
    format = lookup(name)
    format.check_backend("mps")
    return f"Fpx<{format.exponent_bits}, {format.mantissa_bits}>" if format.is_fpx else name.upper()


def byte_strides(tensor: Tensor) -> list[int]:
    """Those of all dimensions but the last."""
    size = tensor.element_size()
    return [size * stride for stride in tensor.stride()[:-1]]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def check_count(count: int, name: str) -> None:
    """Shaders count rows in 32 bits; only their offsets have 64."""
    if count > _MAX_COUNT:
        raise RuntimeError(f"{name} may have up to {_MAX_COUNT} rows on MPS, got {count}")


def _read(name: str, formats: list[str]) -> str:
    if name == "generated/formats.h":
        return metal_header(formats)
    return (SOURCES / name if (SOURCES / name).exists() else _CSRC / name).read_text("utf-8")


def _with_headers(name: str, formats: list[str], seen: set[str]) -> str:
    """compile_shader takes one text. The #line marks keep the compiler's messages useful."""
    if name in seen:
        return ""
    seen.add(name)
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(_read(name, formats).splitlines(), 1):
        if header := re.fullmatch(r'#include "(.+)"', line):
            lines += [_with_headers(header[1], formats, seen), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)


@cache
def _placeholder(device: torch.device) -> Tensor:
    """Bound in place of a tensor that is absent, or empty and so without a buffer."""
    return torch.zeros(16, dtype=torch.uint8, device=device)


class Shader:
    """The kernel function of one file, with its TQ_ macros set."""

    def __init__(self, file: str, simdgroups: int, **macros: object) -> None:
        self.file, self.threads = file, LANES * simdgroups
        self.macros = {"simdgroups": simdgroups, **macros}

    def source(self) -> str:
        lines = [f"#define TQ_{name.upper()} {value}" for name, value in self.macros.items()]
        words = re.findall(r"\w+", " ".join(lines))
        formats = [name for name in GGML if name.upper() in words]
        if os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":  # masks need NaN and infinity
            lines += ["#if __METAL_VERSION__ >= 320", "#pragma METAL fp math_mode(safe)", "#endif"]
        return "\n".join([*lines, _with_headers(self.file, formats, set()), ""])

    @cached_property
    def _function(self) -> Any:
        self._library = torch.mps.compile_shader(self.source())
        function = getattr(self._library, f"tq_{Path(self.file).stem}")
        if (width := function.thread_execution_width) != LANES:
            raise RuntimeError(f"it needs simdgroups of {LANES} threads, and this GPU has {width}")
        return function

    def launch(
        self, groups: tuple[int, int, int], first: Tensor, *rest: Argument, **options: int
    ) -> None:
        """Queues whole threadgroups. A tensor is bound at its first element, without strides."""
        if 0 in groups:
            return
        absent = _placeholder(first.device)
        bound = [
            a if type(a) is list or (a is not None and a.numel()) else absent  # type: ignore[union-attr]
            for a in (first, *rest)
        ]
        threads = groups[0] * self.threads, groups[1], groups[2]
        self._function(*bound, threads=threads, group_size=(self.threads, 1, 1), **options)


shader = cache(Shader)
