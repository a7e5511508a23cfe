"""What each aten op does to a QuantTensor. Copies and moves are here, and the table of the rest."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchqkern._backends.layout import check_device, packed_shape
from torchqkern._formats import lookup
from torchqkern._weights import collectives, reading, writing
from torchqkern._weights.tensor import (
    FUNCTION_HANDLERS,
    HOOKS,
    QuantTensor,
    check_dtype,
    from_canonical,
    functional_linear,
    outside_inference_mode,
    unsupported,
)
from torchqkern._weights.view import QuantView, has_whole_rows, take_view, transposed

aten = torch.ops.aten


def _with_settings(copy: QuantTensor, weight: QuantTensor) -> QuantTensor:
    if weight._settings:
        copy._settings = weight._settings
    return copy


def _alias(weight: QuantTensor) -> QuantTensor:
    if isinstance(weight, QuantView):
        return QuantView(weight._source, weight._geometry)
    alias = QuantTensor(weight._packed, weight._scales, weight._description, weight.dtype)
    alias._is_alias = True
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


def _copy_view(view: QuantView, **options: Any) -> Any:
    """Whole rows stay quantized, and so does their transpose unless it is to be contiguous."""
    if has_whole_rows(view):
        return _copy(view.gathered(), **options)
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    if keeps_strides and view.dim() > 1 and has_whole_rows(rows := transposed(view)):
        return transposed(_copy(rows, **options))
    return NotImplemented


def _copy(weight: QuantTensor, **options: Any) -> Any:
    if options.get("dtype") == torch.float64:
        return NotImplemented
    if isinstance(weight, QuantView):
        return _copy_view(weight, **options)
    dtype, device = _target(weight, **options)
    if device.type == weight.device.type:
        with outside_inference_mode():
            parts = weight._packed.to(device, copy=True), weight._scales.to(device, copy=True)
        return _with_settings(QuantTensor(*parts, weight._description, dtype), weight)
    format, _, in_features = weight._description
    data = weight._canonical()
    copy = from_canonical(data, weight._scales, lookup(format), in_features, dtype, device)
    return _with_settings(copy, weight)


def _zeros_like(weight: QuantTensor, **options: Any) -> Any:
    """Zero bytes decode to zeros in every format."""
    if isinstance(weight, QuantView):
        return NotImplemented
    dtype, device = _target(weight, **options)
    format, out_features, in_features = weight._description
    matrix = packed_shape(lookup(format), out_features, in_features, device)
    with outside_inference_mode():
        packed = torch.zeros((*weight.shape[:-2], *matrix), dtype=torch.uint8, device=device)
        scales = torch.zeros_like(weight._scales, device=device)
    return QuantTensor(packed, scales, weight._description, dtype)


def _can_take_data(target: Tensor, source: Tensor) -> bool:
    """torch asks this before `target.data = source`, which leaves a plain tensor no memory."""
    if isinstance(source, QuantTensor) and not isinstance(target, QuantTensor):
        return False
    with torch._C.DisableTorchFunction():
        return aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# These ops are composite, so __torch_dispatch__ never sees them. This key comes before they are
# decomposed, and plain tensors do not have it.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")
_library.impl("flatten_dense_tensors", collectives.flatten, "PythonTLSSnapshot")
_library.impl("unflatten_dense_tensors", collectives.unflatten, "PythonTLSSnapshot")

# A handler that returns NotImplemented leaves the op to the general rules of `_dispatch`.
_HANDLERS: dict[Any, Any] = {
    aten._to_copy.default: _copy,
    aten._unsafe_view.default: partial(take_view, aten.view.default),
    aten.alias.default: _alias,
    aten.cat.default: reading.cat,
    aten.clone.default: _copy,
    aten.copy_.default: writing.copy_into,
    aten.dequantize.self: lambda weight: weight.dequantize(),
    aten.detach.default: _alias,
    aten.empty_like.default: _zeros_like,
    aten.index.Tensor: reading.index,
    aten.index_select.default: reading.index_select,
    aten.mv.default: reading.matrix_vector,
    aten.new_zeros.default: collectives.new_zeros,
}
# These take the op too, and serve all its overloads.
_FAMILIES: dict[str, Any] = {
    "c10d::broadcast_": collectives.broadcast,
    **{f"aten::{name}": reading.multiply for name in ("mm", "bmm", "addmm", "addmm_")},
    **{f"aten::{name}_": writing.update for name in ("add", "sub", "mul", "div", "index_copy")},
}


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = NotImplemented
    if op in _HANDLERS:
        result = _HANDLERS[op](*args, **kwargs)
    elif op._schema.name in _FAMILIES:
        result = _FAMILIES[op._schema.name](op, *args, **kwargs)
    elif op is aten.linear.default and type(args[1]) is QuantTensor:
        result = functional_linear(*args, **kwargs)
    if result is NotImplemented:
        result = op.decompose(*args, **kwargs)  # under inference_mode, `to` and others come whole
    if result is not NotImplemented:
        return result
    if op.is_view and isinstance(args[0], QuantTensor):
        return take_view(op, *args, **kwargs)
    return reading.on_values(op, args, kwargs)


HOOKS.update(
    dispatch=_dispatch,
    new_data=writing.new_data,
    has_whole_rows=has_whole_rows,
    before_gathering=collectives.before_gathering,
    after_gathering=collectives.after_gathering,
)
FUNCTION_HANDLERS.update({Tensor.numpy: reading.to_numpy, Tensor.tolist: reading.to_list})
