"""Writes a GGUF file with the `gguf` package's writer, one tensor in memory at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValue, GGUFValueType, GGUFWriter
from torch import Tensor

from torchqkern._gguf.file import FLOAT_TYPES, shard_names
from torchqkern._gguf.header import TensorInfo

_TYPE_OF = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}


@dataclass(frozen=True)
class Planned:
    """A tensor whose values, or uint8 blocks, `make` gives when their turn comes."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    @classmethod
    def of(cls, values: Tensor) -> "Planned":
        return cls(_TYPE_OF[values.dtype], tuple(values.shape), lambda: values)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.type, self.shape, Path(), 0)


def float_type(dtype: torch.dtype) -> GGMLQuantizationType:
    return _TYPE_OF.get(dtype, GGMLQuantizationType.F32)


def _typed(value: Any) -> GGUFValue:
    """llama.cpp takes a whole number only as uint32, and a list of them as int32."""
    if isinstance(value, GGUFValue):
        return value
    kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
    return GGUFValue(value, kind)


def _bytes(tensor: Planned) -> np.ndarray:
    data = tensor.make().detach().cpu()
    if tensor.type in FLOAT_TYPES and data.dtype != torch.uint8:
        data = data.to(FLOAT_TYPES[tensor.type])
    return data.reshape(-1).contiguous().view(torch.uint8).numpy()


def _write(writer: GGUFWriter, metadata: Mapping[str, Any], tensors: Mapping[str, Planned]) -> None:
    writer.kv_data[0] = {key: _typed(value) for key, value in metadata.items()}
    for name, tensor in tensors.items():
        assert tensor.shape[-1] % GGML_QUANT_SIZES[tensor.type][0] == 0, name
        # Any dtype but uint8 says that the shape counts weights, and not bytes.
        writer.add_tensor_info(name, tensor.shape, np.dtype("f"), tensor.info.nbytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(_bytes(tensor))


def check_target(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path, got {type(path).__name__}")
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; name the GGUF file to write in it")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is a pipe or a device; name a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{target} cannot be written, since {target.parent} is no folder")
    if len(shard_names(target.name)) > 1:
        raise ValueError(f"{target} is named as a shard, and one whole file is written")
    return target


def write_file(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Mapping[str, Planned]
) -> None:
    """The file takes the place of `path` once it is whole. A link there is replaced, not followed.

    A value of `metadata` is a GGUFValue, or has the type that llama.cpp expects of its kind.
    """
    target = check_target(path)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        writer = GGUFWriter(draft := Path(folder, "new.gguf"), "")
        try:
            _write(writer, metadata, tensors)
        finally:
            writer.close()
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, draft)
        os.replace(draft, target)
