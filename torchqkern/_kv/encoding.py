"""How a head's keys or values become stored rows: padded, perhaps rotated, then encoded."""

import operator
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES, MAX_HEAD_DIM, kv_name
from torchqkern._ops import attention as kernels
from torchqkern._weights.tensor import check_dtype, check_plain


class Encoding(NamedTuple):
    """Padding and rotation keep dot products, so a query that takes the keys' meets them as is."""

    format: str
    head_dim: int
    padding: int = 0  # zeros that fill the last block
    rotation: int = 0  # the size of the Hadamard blocks; 0 for none

    @property
    def row_dtype(self) -> torch.dtype:
        return KV_DTYPES.get(self.format, torch.uint8)

    @property
    def row_size(self) -> int:
        if self.format in KV_DTYPES:
            return self.head_dim
        return (self.head_dim + self.padding) // KV_BLOCK * KV_BLOCK_BYTES[self.format]

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.row_dtype.itemsize

    def apply(self, x: Tensor) -> Tensor:
        """(..., head_dim) in the coordinates of the stored rows."""
        if self.padding:
            x = F.pad(x, (0, self.padding))
        if self.rotation:  # which can gather more in one value than FP16 holds
            x = kernels.hadamard(x.float() if x.dtype == torch.float16 else x, self.rotation)
        return x

    def undo(self, x: Tensor) -> Tensor:
        if self.rotation:
            x = kernels.hadamard(x, self.rotation)
        return x[..., : self.head_dim].contiguous() if self.padding else x

    def decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self.format in KV_DTYPES:
            return rows.to(dtype)
        direct = not self.rotation and dtype != torch.float64
        values = kernels.kv_read(rows, self.format, dtype if direct else torch.float32)
        return self.undo(values).to(dtype)


def integer(value: int, name: str, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    value = value if isinstance(value, int) else operator.index(value)
    if (least is not None and value < least) or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return value


def rotated(rotate: bool | str, key_format: str, value_format: str) -> tuple[bool, bool]:
    """Whether `rotate` asks for the keys, and for the values. Floats gain nothing by it."""
    if not isinstance(rotate, bool) and rotate not in ("keys", "values"):
        raise ValueError(f"rotate must be True, False, 'keys' or 'values', got {rotate!r}")
    keys = rotate in (True, "keys") and key_format not in KV_DTYPES
    values = rotate in (True, "values") and value_format not in KV_DTYPES
    if rotate and not keys and not values:
        raise ValueError(
            f"rotate={rotate!r} needs a quantized format, got {key_format} keys and "
            f"{value_format} values"
        )
    return keys, values


def encodings(
    head_dim: int,
    value_dim: int | None,
    key_format: str | int,
    value_format: str | int,
    rotate: bool | str,
) -> tuple[Encoding, Encoding]:
    """Those of a cache's keys and values, from the arguments of its constructor."""

    def encoding(format: str, dim: int, is_rotated: bool) -> Encoding:
        width = dim if format in KV_DTYPES else dim + -dim % KV_BLOCK
        return Encoding(format, dim, width - dim, width & -width if is_rotated else 0)

    head_dim = integer(head_dim, "head_dim", 1, MAX_HEAD_DIM)
    value_dim = head_dim if value_dim is None else integer(value_dim, "value_dim", 1, MAX_HEAD_DIM)
    formats = kv_name(key_format, "key_format"), kv_name(value_format, "value_format")
    keys, values = rotated(rotate, *formats)
    return encoding(formats[0], head_dim, keys), encoding(formats[1], value_dim, values)


def check_device(device: torch.device, name: str) -> None:
    if device.type not in ("cpu", "cuda", "mps", "meta"):
        raise ValueError(
            f"{name} must be on cpu, cuda or mps, got {device}: torchqkern's attention has no "
            "kernel there"
        )


def cache_device(device: torch.device | str | int) -> torch.device:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device or a name such as 'cuda', got {device!r}")
    device = torch.device(device)
    check_device(device, "a cache")
    return device


def check_floats(x: Tensor, name: str, stored: Tensor) -> None:
    """What a cache that holds `stored` asks of the keys, values and queries that it is given."""
    if type(x) is not Tensor:
        check_plain(x, name)
    check_dtype(x.dtype, name)
    if not (x.is_cpu and stored.is_cpu) and x.device != stored.device:
        raise ValueError(
            f"{name} must be on the cache's device, {stored.device}; got {x.device}. A cache's "
            "constructor takes its device"
        )


def warn_of_lost_gradients() -> None:
    if torch.is_grad_enabled():
        warnings.warn(
            "no gradient flows to keys and values through a cache: run under torch.no_grad(), or "
            "train without the cache",
            stacklevel=2,
        )
