"""What llama.cpp's converter does to a tensor, and how that is undone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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
