"""A packed weight on MPS is its canonical rows, padded with zeros to whole panels.

It has the shape of the CPU's, so FPx rows are padded to 32 columns. Packing needs no shader.
"""

import torch
from torch import Tensor

from torchqkern._backends.layout import PANEL_ROWS, packed_shape
from torchqkern._formats import lookup

UNIT = 32  # the weights that a shader unpacks at once
_MPS = torch.device("mps")


def matrix_shape(format: str, out_features: int, in_features: int) -> tuple[int, ...]:
    return packed_shape(lookup(format), out_features, in_features, _MPS)


def padded_rows(packed: Tensor) -> Tensor:
    """(..., panels, bytes a panel) as (..., rows, bytes a row)."""
    *stack, panels, panel_bytes = packed.shape
    return packed.view(*stack, panels * PANEL_ROWS, panel_bytes // PANEL_ROWS)


def pack(data: Tensor, format: str, in_features: int) -> Tensor:
    *stack, rows, row_bytes = data.shape
    packed = data.new_zeros((*stack, *matrix_shape(format, rows, in_features)))
    padded_rows(packed)[..., :rows, :row_bytes] = data
    return packed


def unpack(packed: Tensor, format: str, out_features: int, in_features: int) -> Tensor:
    data = padded_rows(packed)[..., :out_features, : lookup(format).row_bytes(in_features)]
    return data.clone(memory_format=torch.contiguous_format)


def with_dense_rows(tensor: Tensor, alignment: int = 1) -> Tensor:
    """`tensor`, or a copy unless each row is contiguous and at a multiple of `alignment`."""
    *strides, last = tensor.stride()
    is_aligned = alignment == 1 or not any(
        step % alignment for step in (tensor.storage_offset(), *strides)
    )
    if is_aligned and (last == 1 or tensor.shape[-1] == 1):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
