"""A GGUF model on disk, in one file or several: its metadata and the bytes of its tensors."""

import math
import mmap
import os
import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from torchqkern._formats import GGML
from torchqkern._gguf.header import TensorInfo, read_header, read_typed_metadata

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_OF_ONE_SHARD = ("split.no", "general.alignment")
_REQUIRED: Any = object()
_WEIGHTS_AT_ONCE = 1 << 22
_MAX_REASON = 1200


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it. `rows` is uint8, of shape (..., bytes a row)."""

    type: GGMLQuantizationType
    rows: Tensor

    def floats(self, dtype: torch.dtype) -> Tensor:
        if self.type in FLOAT_TYPES:
            return self.rows.view(FLOAT_TYPES[self.type]).to(dtype, copy=True)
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
    return kind in FLOAT_TYPES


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


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_MAX_REASON])


class _Shard:
    """Held open, so that a file renamed over it goes unseen. Writing to it is an error."""

    def __init__(self, path: Path, index: int, count: int, files: ExitStack) -> None:
        if count > 1 and not path.exists():
            raise FileNotFoundError(
                f"{path} is missing: it is shard {index + 1} of {count}, and all must be in one "
                "folder"
            )
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a GGUF file: it is a folder, a pipe or a device")
        self.path, self.file = path, files.enter_context(path.open("rb"))
        self.status = os.fstat(self.file.fileno())
        try:
            self.header = read_header(path, self.file)
        finally:  # which may be why the header made no sense
            self.check_unchanged()
        metadata = self.header.metadata
        number, total = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (number, total) != (index, count):
            claim = f"shard {number + 1} of {total!r:.20}" if isinstance(number, int) else "a shard"
            raise ValueError(
                f"{path} says that it is {claim}, and its name does not; shards are named as in "
                "model-00001-of-00003.gguf"
            )

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self.status)
        except OSError:
            return False

    def changed(self) -> ValueError:
        return ValueError(f"{self.path} changed while it was being read; load it again")

    def check_unchanged(self) -> None:
        """A copy may put the time of writing back, but not ctime. That moves with a rename too."""
        then, now = self.status, os.fstat(self.file.fileno())
        is_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if is_written or (now.st_ctime_ns != then.st_ctime_ns and self.is_in_place()):
            raise self.changed()


class GgufFile:
    """Opening one reads and checks the headers alone. All that is read is of one version of it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        paths = [Path(name) for name in shard_names(os.fspath(path))]
        with ExitStack() as files:
            shards = [_Shard(name, index, len(paths), files) for index, name in enumerate(paths)]
            self._shards = dict(zip(paths, shards, strict=True))
            self.path, self.metadata = paths[0], shards[0].header.metadata
            self.tensors = {name: info for s in shards for name, info in s.header.tensors.items()}
            self._check_shards(shards)
            self._stacked: dict[str, list[TensorInfo]] = {}
            self.on_read: Callable[[str], object] | None = None  # given each tensor's name
            self._close = weakref.finalize(self, files.pop_all().close)

    def __enter__(self) -> "GgufFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _check_shards(self, shards: list[_Shard]) -> None:
        for earlier, shard in pairwise(shards):
            if not earlier.is_in_place():  # so the later ones may be its successor's
                raise earlier.changed()
            for key, value in shard.header.metadata.items():
                if key not in _OF_ONE_SHARD and self.metadata.get(key) != value:
                    raise self.inconsistent(
                        f"{shard.path} has another {key[:80]!r}; it may be a different model's"
                    )
        listed = sum(len(shard.header.tensors) for shard in shards)
        expected = self.get("split.tensors.count", int, listed)
        if not len(self.tensors) == listed == expected:
            raise self.inconsistent(
                f"its shards list {listed} tensors, {len(self.tensors)} of them different, in "
                f"place of {expected}; they may come from different models"
            )

    @property
    def version(self) -> tuple[tuple[int, int], ...]:
        """Another file at the same path has another."""
        return tuple((s.status.st_size, s.status.st_mtime_ns) for s in self._shards.values())

    def typed_metadata(self) -> dict[str, gguf.GGUFValue]:
        """To be copied into a file that is not split, and has the usual alignment."""
        shard = self._shards[self.path]
        typed = read_typed_metadata(self.path, shard.file)
        shard.check_unchanged()
        return {
            key: entry
            for key, entry in typed.items()
            if entry.value != [] and not key.startswith(("split.", *_OF_ONE_SHARD))
        }

    def inconsistent(self, reason: str) -> ValueError:
        """`reason` may quote the file, and is made safe to print."""
        return ValueError(f"{self.path} is inconsistent: {_printable(reason)}")

    def unsupported(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} cannot be loaded: {_printable(reason)}")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value of a metadata key. Numbers must be finite, and not negative."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.inconsistent(f"it lacks the key {key}")
            return default
        return self.checked(key, self.metadata[key], kind)

    def checked(self, key: str, value: Any, kind: type) -> Any:
        if kind is float and type(value) is int:
            value = float(value)
        is_out_of_range = isinstance(value, int | float) and not 0 <= value < math.inf
        if is_out_of_range or type(value) is not kind:
            wanted = {int: "a whole number", float: "a finite number"}.get(kind)
            wanted = f"{wanted} of at least 0" if wanted else f"a {kind.__name__}"
            raise self.inconsistent(f"{key} must be {wanted}, got {value!r:.60}")
        return value

    def stack(self, name: str, parts: list[str]) -> None:
        """From now on `parts` are one tensor, with one more axis."""
        if name in self.tensors:
            raise self.inconsistent(f"it has both {name} and {parts[0]}")
        infos = [self.tensors.pop(part) for part in parts]
        for part, info in zip(parts, infos, strict=True):
            if (info.type, info.shape) != (infos[0].type, infos[0].shape):
                raise self.unsupported(f"{part} and {parts[0]} differ in format or shape")
        self._stacked[name] = infos
        self.tensors[name] = replace(infos[0], shape=(len(infos), *infos[0].shape))

    def read(self, name: str) -> Stored:
        """Into pages of its own, which go back to the system as soon as they have been packed.

        Those of a mapped file would stay resident, and the heap's would leave holes behind.
        """
        info = self.tensors[name]
        pages = mmap.mmap(-1, info.nbytes, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # small pages take longer to fault in than to fill
            pages.madvise(mmap.MADV_HUGEPAGE)
        for index, part in enumerate(self._stacked.get(name, [info])):
            shard, start = self._shards[part.path], index * part.nbytes
            shard.file.seek(part.offset)
            if shard.file.readinto(memoryview(pages)[start : start + part.nbytes]) != part.nbytes:
                raise shard.changed()
            shard.check_unchanged()
        if self.on_read is not None:
            self.on_read(name)
        rows = torch.frombuffer(pages, dtype=torch.uint8)
        return Stored(info.type, rows.view(*info.shape[:-1], info.row_bytes))
