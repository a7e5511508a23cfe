"""A GGUF model on disk, in one file or several: its metadata and the bytes of its tensors."""

import math
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from torchqkern._formats import GGML
from torchqkern._gguf.header import Header, read_header

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_REQUIRED: Any = object()
_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it. `rows` is uint8, of shape (..., bytes a row)."""

    type: GGMLQuantizationType
    rows: Tensor

    def floats(self, dtype: torch.dtype) -> Tensor:
        if self.type in _FLOAT_TYPES:
            return self.rows.view(_FLOAT_TYPES[self.type]).to(dtype, copy=True)
        shape = gguf.quant_shape_from_byte_shape(self.rows.shape, self.type)
        values = torch.empty(shape, dtype=dtype, device="cpu")
        step = max(1, _WEIGHTS_AT_ONCE // shape[-1])
        sources = self.rows.reshape(-1, self.rows.shape[-1]).split(step)
        for source, target in zip(sources, values.view(-1, shape[-1]).split(step), strict=True):
            target.copy_(torch.from_numpy(gguf.dequantize(source.numpy(), self.type)))
        return values


def has_kernel(kind: GGMLQuantizationType) -> bool:
    return kind.name.lower() in GGML


def is_float(kind: GGMLQuantizationType) -> bool:
    return kind in _FLOAT_TYPES


def can_decode(kind: GGMLQuantizationType) -> bool:
    block = torch.zeros(1, gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8, device="cpu")
    try:
        Stored(kind, block).floats(torch.float32)
    except NotImplementedError:
        return False
    return True


def shard_names(name: str) -> list[str]:
    """The names of all the files of a split model, given any one; otherwise `name` alone."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or int(match[2]) == 0:
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)]


def _read_shard(path: Path, index: int, count: int) -> Header:
    if count > 1 and not path.exists():
        raise FileNotFoundError(
            f"{path} is missing: it is shard {index + 1} of {count}, and all must be in one folder"
        )
    header = read_header(path)
    number, total = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if (number, total) != (index, count):
        claim = f"shard {number + 1} of {total!r:.20}" if isinstance(number, int) else "a shard"
        raise ValueError(
            f"{path} says that it is {claim}, and its name does not; shards are named as in "
            "model-00001-of-00003.gguf"
        )
    return header


class GgufFile:
    """Opening one reads and checks the headers alone."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        paths = [Path(name) for name in shard_names(os.fspath(path))]
        headers = [_read_shard(shard, index, len(paths)) for index, shard in enumerate(paths)]
        self.path, self.metadata = paths[0], headers[0].metadata
        self.tensors = {name: info for header in headers for name, info in header.tensors.items()}
        listed = sum(len(header.tensors) for header in headers)
        expected = self.get("split.tensors.count", int, listed)
        if not len(self.tensors) == listed == expected:
            raise self.inconsistent(
                f"its shards hold {len(self.tensors)} different tensors, not {expected}; they may "
                "come from different models"
            )

    def inconsistent(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} is inconsistent: {reason}")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value of a metadata key. Numbers must be finite, and not negative."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.inconsistent(f"it lacks the key {key}")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            value = float(value)
        is_out_of_range = isinstance(value, int | float) and not 0 <= value < math.inf
        if is_out_of_range or type(value) is not kind:
            wanted = {int: "a whole number", float: "a finite number"}.get(kind)
            wanted = f"{wanted} of at least 0" if wanted else f"a {kind.__name__}"
            raise self.inconsistent(f"{key} must be {wanted}, got {value!r:.60}")
        return value

    def read(self, name: str) -> Stored:
        """Into pages of its own, which go back to the system as soon as they have been packed.

        Those of a mapped file would stay resident, and the heap's would leave holes behind.
        """
        info = self.tensors[name]
        pages = mmap.mmap(-1, info.nbytes, access=mmap.ACCESS_COPY)
        with info.path.open("rb") as file:
            file.seek(info.offset)
            if file.readinto(pages) != info.nbytes:
                raise ValueError(f"{info.path} was truncated while it was being read")
        rows = torch.frombuffer(pages, dtype=torch.uint8)
        return Stored(info.type, rows.view(*info.shape[:-1], info.row_bytes))
