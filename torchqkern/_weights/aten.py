"""The aten ops that a QuantTensor supports: copies, moves, and views of a stack of matrices.

There is no fallback that dequantizes for other ops: it would be slow, and would lose writes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchqkern._backends.layout import check_device, packed_shape
from torchqkern._formats import lookup
from torchqkern._weights.tensor import (
    ATEN_HANDLERS,
    QuantTensor,
    check_dtype,
    finish,
    from_canonical,
    functional_linear,
    outside_inference_mode,
    quantize,
    unsupported,
)

aten = torch.ops.aten


def _map(weight: QuantTensor, change: Callable[[Tensor], Tensor]) -> QuantTensor:
    with outside_inference_mode():
        packed, scales = change(weight._packed), change(weight._scales)
    return QuantTensor(packed, scales, weight._description, weight.dtype)


def _with_settings(copy: QuantTensor, weight: QuantTensor) -> QuantTensor:
    if weight._settings:
        copy._settings = weight._settings
    return copy


def _alias(weight: QuantTensor) -> QuantTensor:
    alias = QuantTensor(weight._packed, weight._scales, weight._description, weight.dtype)
    return _with_settings(alias, weight)


def _target(
    weight: QuantTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    memory_format: torch.memory_format | None = None,
    non_blocking: bool = False,  # a permission, not used: repacking needs the bytes at once
) -> tuple[torch.dtype, torch.device]:
    """The dtype and device that the options of a copy ask for."""
    if layout not in (None, torch.strided) or pin_memory:
        raise unsupported("pinned memory" if pin_memory else str(layout))
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        raise unsupported(str(memory_format))
    dtype, device = dtype or weight.dtype, torch.device(device or weight.device)
    check_dtype(dtype, "the dtype of a QuantTensor")
    check_device(device)
    return dtype, device


def _copy(weight: QuantTensor, **options: Any) -> QuantTensor:
    dtype, device = _target(weight, **options)
    if device.type == weight.device.type:
        with outside_inference_mode():
            parts = weight._packed.to(device, copy=True), weight._scales.to(device, copy=True)
        return _with_settings(QuantTensor(*parts, weight._description, dtype), weight)
    format, _, in_features = weight._description
    data = weight._canonical()
    copy = from_canonical(data, weight._scales, lookup(format), in_features, dtype, device)
    return _with_settings(copy, weight)


def _zeros_like(weight: QuantTensor, **options: Any) -> QuantTensor:
    """Zero bytes decode to zeros in every format."""
    dtype, device = _target(weight, **options)
    format, out_features, in_features = weight._description
    matrix = packed_shape(lookup(format), out_features, in_features, device)
    with outside_inference_mode():
        packed = torch.zeros((*weight.shape[:-2], *matrix), dtype=torch.uint8, device=device)
        scales = torch.zeros_like(weight._scales, device=device)
    return QuantTensor(packed, scales, weight._description, dtype)


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantTensor):
        values = source.dequantize(torch.float32)  # type: ignore[call-arg]
        if tiles := source._settings.get("tiles"):  # type: ignore[attr-defined]
            # From a TiledLinear's state dict, for a float layer, which will not reorder its input.
            values = values.unflatten(1, (*tiles, -1)).transpose(1, 2).flatten(1)
        return target.copy_(values, non_blocking)
    if source.shape != target.shape:
        raise ValueError(
            f"a QuantTensor of shape {tuple(target.shape)} can be overwritten only by a tensor of "
            f"that shape, got {tuple(source.shape)}"
        )
    if not isinstance(source, QuantTensor):
        source = quantize(source if target.is_cuda else source.to(target.device), target.format)
    if source.format != target.format:
        raise ValueError(
            f"a {target.format} weight cannot take {source.format} values: quantize both to one "
            "format, load with assign=True, or copy from dequantize() to round a second time"
        )
    if source.device != target.device:
        source = _copy(source, device=target.device)

    def write() -> None:
        target._packed.copy_(source._packed)
        target._scales.copy_(source._scales)
        # Dispatch is below autograd here; this lets a pending backward pass notice the write.
        torch.autograd.graph.increment_version(target._packed)

    finish(write)
    return target


def _stack_view(op: Callable[..., Tensor]) -> Callable[..., QuantTensor]:
    def view(weight: QuantTensor, dim: int = 0, *rest: Any) -> QuantTensor:
        dim = dim + weight.dim() if dim < 0 else dim
        if not 0 <= dim < weight.dim() - 2:
            raise unsupported("indexing the rows or columns of a matrix")
        if not op(weight._packed, dim, *rest).is_contiguous():
            raise unsupported("an index that skips over matrices")
        return _map(weight, lambda part: op(part, dim, *rest))

    return view


def _can_take_data(target: Tensor, source: Tensor) -> bool:
    """torch asks this before `target.data = source`, which leaves a plain tensor no memory."""
    if isinstance(source, QuantTensor) and not isinstance(target, QuantTensor):
        return False
    with torch._C.DisableTorchFunction():
        return aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# The op is composite, so __torch_dispatch__ never sees it. This key comes before it is decomposed,
# and plain tensors do not have it.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")

ATEN_HANDLERS.update(
    {
        aten._to_copy.default: _copy,
        aten.alias.default: _alias,
        aten.clone.default: _copy,
        aten.copy_.default: _copy_into,
        aten.dequantize.self: QuantTensor.dequantize,
        aten.detach.default: _alias,
        aten.empty_like.default: _zeros_like,
        aten.linear.default: functional_linear,
        aten.select.int: _stack_view(aten.select.int),
        aten.slice.Tensor: _stack_view(aten.slice.Tensor),
    }
)
