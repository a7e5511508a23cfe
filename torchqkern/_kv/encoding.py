"""How a head's keys or values become stored rows: balanced, padded, rotated, then encoded."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES, MAX_HEAD_DIM, kv_name
from torchqkern._kv import balance as balancing
from torchqkern._kv.checks import integer
from torchqkern._ops import attention as kernels

Rotate = bool | str | None


class Encoding(NamedTuple):
    """Padding and rotation keep dot products, so a query that takes the keys' meets them as is."""

    format: str
    head_dim: int
    padding: int = 0  # zeros that fill the last block
    rotation: int = 0  # the size of the Hadamard blocks; 0 for none
    balance: Tensor | None = None  # of rotated keys, once there are some; see balance.py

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

    def with_balance(self, balance: Tensor | None) -> "Encoding":
        return Encoding(self.format, self.head_dim, self.padding, self.rotation, balance)

    def turn(self, x: Tensor) -> Tensor:
        """(..., head_dim), padded and rotated."""
        if self.padding:
            x = F.pad(x, (0, self.padding))
        if self.rotation:  # which can gather more in one value than FP16 holds
            x = kernels.hadamard(x.float() if x.dtype == torch.float16 else x, self.rotation)
        return x

    def turn_back(self, x: Tensor) -> Tensor:
        if self.rotation:
            x = kernels.hadamard(x, self.rotation)
        return x[..., : self.head_dim].contiguous() if self.padding else x

    def prepare(self, x: Tensor) -> Tensor:
        """Keys or values as the floats that are encoded."""
        return self.turn(x if self.balance is None else balancing.apply(x, self.balance))

    def decode(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self.format in KV_DTYPES:
            return rows.to(dtype)
        direct = not self.rotation and dtype != torch.float64
        x = self.turn_back(kernels.kv_read(rows, self.format, dtype if direct else torch.float32))
        return (x if self.balance is None else balancing.undo(x, self.balance)).to(dtype)


def rotated(rotate: Rotate, key_format: str, value_format: str) -> tuple[bool, bool]:
    """Whether `rotate` asks for the keys, and for the values. Floats gain nothing by it."""
    if not isinstance(rotate, bool) and rotate not in (None, "keys", "values"):
        raise ValueError(f"rotate must be True, False, 'keys', 'values' or None, got {rotate!r}")
    keys = rotate in (None, True, "keys") and key_format not in KV_DTYPES
    values = rotate in (None, True, "values") and value_format not in KV_DTYPES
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
    rotate: Rotate,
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
