"""Runs of a quantized weight's rows, which are numbered through all the matrices of a stack."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchqkern._backends.layout import PANEL_ROWS, panel_count
from torchqkern._formats import lookup
from torchqkern._weights.tensor import QuantTensor, from_canonical, outside_inference_mode


@contextmanager
def _as_views() -> Iterator[None]:
    """Inside dispatch a view would get a version of its own, and a write to it go unnoticed."""
    key = torch._C.DispatchKey.ADInplaceOrView
    with outside_inference_mode(), torch._C._SetExcludeDispatchKeyGuard(key, False):
        yield


def _part(weight: QuantTensor, packed: Tensor, scales: Tensor, rows: int) -> QuantTensor:
    format, _, columns = weight._description
    part = QuantTensor(packed, scales, (format, rows, columns), weight.dtype)
    part._is_alias = True
    return part


def restacked(weight: QuantTensor, stack: tuple[int, ...]) -> QuantTensor:
    """The same memory, with other dimensions before those of a matrix."""
    dims = weight._scales.dim() - 1
    with _as_views():
        parts = [t.view((*stack, *t.shape[dims:])) for t in (weight._packed, weight._scales)]
    return _part(weight, parts[0], parts[1], weight._description[1])


def cover(weight: QuantTensor, start: int, stop: int) -> tuple[QuantTensor, int]:
    """The least part of the weight's memory that holds these rows, and the number of its first.

    That is some panels of one matrix, or a stack of whole matrices.
    """
    rows = weight._description[1]
    stack = restacked(weight, (math.prod(weight._scales.shape[:-1]),))
    first, last = start // rows, (stop - 1) // rows
    with _as_views():
        if first != last:
            chosen = slice(first, last + 1)
            return _part(weight, stack._packed[chosen], stack._scales[chosen], rows), first * rows
        panels = slice((start - first * rows) // PANEL_ROWS, panel_count(stop - first * rows))
        low, high = panels.start * PANEL_ROWS, min(panels.stop * PANEL_ROWS, rows)
        parts = stack._packed[first, panels], stack._scales[first, low:high]
    return _part(weight, *parts, high - low), first * rows + low


def matrices(weight: QuantTensor) -> list[QuantTensor]:
    stack = restacked(weight, (math.prod(weight._scales.shape[:-1]),))
    parts = zip(stack._packed, stack._scales, strict=True)
    return [_part(weight, *part, weight._description[1]) for part in parts]


def records(weight: QuantTensor) -> Tensor:
    """uint8 (..., rows, bytes): each row's canonical bytes, and then its scale if it has one."""
    data = weight._canonical()
    if not lookup(weight.format).has_row_scales:
        return data
    return torch.cat([data, weight._scales.unsqueeze(-1).view(torch.uint8)], dim=-1)


def record_bytes(format: str, columns: int) -> int:
    spec = lookup(format)
    return spec.row_bytes(columns) + torch.float32.itemsize * spec.has_row_scales


def from_records(rows: Tensor, format: str, columns: int, dtype: torch.dtype) -> QuantTensor:
    spec = lookup(format)
    data, tail = rows.tensor_split([spec.row_bytes(columns)], dim=-1)
    if spec.has_row_scales:
        scales = tail.flatten(-2).clone(memory_format=torch.contiguous_format).view(torch.float32)
    else:
        scales = rows.new_empty((*rows.shape[:-2], 0), dtype=torch.float32)
    return from_canonical(data.contiguous(), scales, spec, columns, dtype, rows.device)
