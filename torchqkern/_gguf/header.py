"""Parses the header of one GGUF file, trusting none of its counts.

The `gguf` package's reader takes them on trust, and makes several arrays of every token. This one
refuses a count that the file is too small for before it allocates anything.
"""

import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValue,
    GGUFValueType,
)

VERSIONS = (2, 3)
# Far above any real model's: the largest headers have about 15 MB and under a million strings.
MAX_HEADER_BYTES = 1 << 27
MAX_ITEMS = 1 << 22
MAX_ENTRIES = 1 << 17
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 63  # of a tensor

_LFS_POINTER = b"version https://git-lfs"
_SCALAR_CODES = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TensorInfo:
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as in torch
    path: Path
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.size, self.position = os.fstat(file.fileno()).st_size, 0
        self.items = 0

    def damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {reason}")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > min(self.size, MAX_HEADER_BYTES):
            raise ValueError(
                f"{self.path} is truncated or damaged: its header claims at least "
                f"{self.position:,} bytes, in a file of {self.size:,}"
            )
        return self.file.read(count)

    def scalars(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize("<" + code)))

    def count(self, what: str, most: int, code: str = "Q") -> int:
        (count,) = self.scalars(code)
        if count > most:
            raise self.damaged(f"its header claims {count:,} {what}, and at most {most:,} are read")
        return count

    def string(self) -> str:
        length = int.from_bytes(self.take(_LENGTH_BYTES), "little")
        return self.take(length).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` in one loop, since a vocabulary with its merges has up to a million."""
        found, read, number = [], self.file.read, int.from_bytes
        position, limit = self.position, min(self.size, MAX_HEADER_BYTES)
        for _ in range(count):
            length = number(read(_LENGTH_BYTES), "little")
            position += _LENGTH_BYTES + length
            if position > limit:
                self.take(position - self.position)  # which raises
            found.append(read(length).decode("utf-8", "replace"))
        self.position = position
        return found

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _SCALAR_CODES:
            raise self.damaged(f"{key[:80]!r} has the unknown value type {kind}")
        return list(self.scalars(_SCALAR_CODES[kind], count))

    def value(self, key: str) -> Any:
        if not key:
            raise self.damaged("a key in its header is empty")
        (kind,) = self.scalars("I")
        if key == "general.alignment" and kind != GGUFValueType.UINT32:
            raise self.damaged("general.alignment must be a uint32")
        if kind != GGUFValueType.ARRAY:
            return self.values(key, kind, 1)[0]
        (kind,) = self.scalars("I")
        count = self.count(f"items in {key[:80]!r}", MAX_ITEMS - self.items)
        self.items += count
        return self.values(key, kind, count)

    def check_start(self) -> None:
        start = self.file.read(len(_LFS_POINTER))
        self.file.seek(0)
        if start == _LFS_POINTER:
            raise ValueError(
                f"{self.path} is a Git LFS pointer, not the model: run `git lfs pull`, or download "
                "the file itself"
            )
        if not start.startswith(b"GGUF"):
            found = f"it starts with {start[:16]!r}" if start else "it is empty"
            raise ValueError(f"{self.path} is not a GGUF file: {found}")
        _, version = self.scalars("I", 2)
        if version in [known << 24 for known in VERSIONS]:
            raise ValueError(
                f"{self.path} is big-endian; convert it with `gguf-convert-endian FILE little`"
            )
        if version not in VERSIONS:
            raise ValueError(f"{self.path} is GGUF version {version}; versions 2 and 3 are read")

    def tensor(self, name: str) -> tuple[GGMLQuantizationType, tuple[int, ...], int]:
        label = f"tensor {name[:80]!r}"
        if len(name.encode()) > MAX_NAME_BYTES:
            raise self.damaged(f"the name of {label} has over {MAX_NAME_BYTES} bytes")
        shape = self.scalars("Q", self.count(f"dimensions in {label}", MAX_DIMENSIONS, "I"))[::-1]
        (number,), (offset,) = self.scalars("I"), self.scalars("Q")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{self.path} has {label} in type {number}, which the installed gguf package does "
                "not know; the file is newer, damaged, or from a fork of llama.cpp"
            )
        kind = GGMLQuantizationType(number)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"{label} has shape {shape}, which {kind.name} cannot hold")
        return kind, shape, offset

    def entries(self, count: int, read: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            name = self.string()
            if name in found:
                raise self.damaged(f"{name[:80]!r} appears twice in its header")
            found[name] = read(name)
        return found

    def check_extents(self, tensors: dict[str, TensorInfo], start: int, alignment: int) -> None:
        """Each tensor follows the one before, as ggml demands. A wrong type or shape shows so."""
        expected = end = start
        for name, tensor in tensors.items():
            if tensor.offset != expected:
                fault = "overlaps" if tensor.offset < end else "does not follow"
                raise self.damaged(
                    f"tensor {name!r} {fault} what comes before it: its offset is "
                    f"{tensor.offset - start:,}, and must be {expected - start:,}"
                )
            end = tensor.offset + tensor.nbytes
            expected = _aligned(end, alignment)
        if end > self.size:
            raise ValueError(
                f"{self.path} is truncated: its tensors end at byte {end:,}, and it has "
                f"{self.size:,}; download it again"
            )
        # Nothing follows the last, and other data may. But not just what another type would take.
        for kind, (block, _) in GGML_QUANT_SIZES.items() if expected < self.size else ():
            end = tensor.offset + replace(tensor, type=kind).nbytes
            if tensor.shape[-1] % block == 0 and self.size in (end, _aligned(end, alignment)):
                raise self.damaged(
                    f"tensor {name!r} is listed as {tensor.type.name}, and has the size of "
                    f"{kind.name}"
                )

    def header(self) -> Header:
        self.check_start()
        tensor_count = self.count("tensors", MAX_ENTRIES)
        metadata = self.entries(self.count("metadata keys", MAX_ENTRIES), self.value)
        listed = self.entries(tensor_count, self.tensor)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise self.damaged(f"general.alignment must be a power of two, got {alignment}")
        start = _aligned(self.position, alignment)
        tensors = {
            name: TensorInfo(kind, shape, self.path, start + offset)
            for name, (kind, shape, offset) in listed.items()
        }
        if tensors:
            self.check_extents(tensors, start, alignment)
        return Header(metadata, tensors)


class _Copier(_Parser):
    """Keeps each value's type, and the bytes of its strings, which need not be UTF-8."""

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        self.last_kind = GGUFValueType(kind)
        if kind == GGUFValueType.STRING:
            return [self.take(self.scalars("Q")[0]) for _ in range(count)]
        return super().values(key, kind, count)

    def typed(self, key: str) -> GGUFValue:
        if isinstance(value := self.value(key), list):
            return GGUFValue(value, GGUFValueType.ARRAY, self.last_kind)
        return GGUFValue(value, self.last_kind)


def read_typed_metadata(path: Path, file: BinaryIO) -> dict[str, GGUFValue]:
    """Of a file that `read_header` has taken, as the `gguf` package's writer takes it."""
    file.seek(0)
    parser = _Copier(path, file)
    parser.check_start()
    return parser.entries(parser.scalars("Q", 2)[1], parser.typed)


def read_header(path: Path, file: BinaryIO) -> Header:
    """Raises ValueError, naming the file and the cause, unless all that it lists is there."""
    return _Parser(path, file).header()
