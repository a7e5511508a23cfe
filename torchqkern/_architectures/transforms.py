"""What llama.cpp's converter does to a tensor, and how that is undone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class Share(NamedTuple):
    """Some rows of a tensor in the file, into which the converter has joined several."""

    tensor: str
    total: int  # of its rows
    rows: slice | list[int]


class Transform:
    """This one leaves the tensor as it is."""

    # One that only moves whole rows takes quantized rows too; any other takes FP32 values.
    moves_rows: ClassVar[bool] = True

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return tensor

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True)
class Interleaved(Transform):
    """llama.cpp's RoPE turns neighbouring rows of a head together, and transformers' its halves."""

    heads: int

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).flatten(0, 2)

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.heads, -1, 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class Shifted(Transform):
    """The file holds a norm's whole factor, where the model adds `offset` to its weight."""

    moves_rows: ClassVar[bool] = False
    offset: int

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return tensor + self.offset

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return tensor - self.offset


@dataclass(frozen=True)
class TiledRows(Transform):
    """Value heads, from row `first` on. transformers keeps those of one key head together.

    The file has `tiles[0]` runs, each with one head for each of the `tiles[1]` key heads.
    """

    tiles: tuple[int, int]
    first: int = 0

    def _transposed(self, tensor: Tensor, grid: tuple[int, ...]) -> Tensor:
        heads = tensor[self.first :].unflatten(0, (*grid, -1)).transpose(0, 1).flatten(0, 2)
        return torch.cat([tensor[: self.first], heads])

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return self._transposed(tensor, self.tiles[::-1])

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return self._transposed(tensor, self.tiles)


@dataclass(frozen=True)
class TiledColumns(Transform):
    """As TiledRows, along each row. It takes quantized rows only if it `keeps` their blocks."""

    tiles: tuple[int, int]

    def keeps(self, block: int, columns: int) -> bool:
        return 1 in self.tiles or columns % (self.tiles[0] * self.tiles[1] * block) == 0

    def _transposed(self, tensor: Tensor, grid: tuple[int, ...]) -> Tensor:
        return tensor if 1 in grid else tensor.unflatten(1, (*grid, -1)).transpose(1, 2).flatten(1)

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return self._transposed(tensor, self.tiles[::-1])

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return self._transposed(tensor, self.tiles)


@dataclass(frozen=True)
class Decay(Transform):
    """The file holds -exp(A_log), with its heads in this `order`."""

    moves_rows: ClassVar[bool] = False
    order: Transform

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return self.order.to_gguf(-tensor.exp())

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return self.order.from_gguf(tensor).neg().log()


@dataclass(frozen=True)
class InFloats(Transform):
    """A weight that is meant to be dequantized. The file may hold its matrices transposed."""

    moves_rows: ClassVar[bool] = False
    is_transposed: bool

    def to_gguf(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed else tensor

    def from_gguf(self, tensor: Tensor) -> Tensor:
        return self.to_gguf(tensor)
