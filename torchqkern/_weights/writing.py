"""Writes to a quantized weight. Rows whose values change are rounded again, and the others keep
their codes. The new weight is complete before the old one is touched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._formats import lookup
from torchqkern._weights.adapters import merging_layer, peft_frames
from torchqkern._weights.merging import Tally, note_merge, tally, unmerged
from torchqkern._weights.rearranged import Arrangement
from torchqkern._weights.rows import from_records, matrices, record_bytes, records
from torchqkern._weights.stochastic import on_the_grid
from torchqkern._weights.tensor import QuantTensor, check_plain, finish, quantize, unsupported
from torchqkern._weights.view import QuantView, has_whole_rows, row_numbers

aten = torch.ops.aten
# The new values of the matrix with this number, given its old ones in FP32.
Change = Callable[[int, Tensor], Tensor]

_SUCCESSORS = ("q4_k", "q4_0", "q5_k", "q5_0", "q6_k", "q8_0")
_MORE_BITS = 2  # so that the second rounding adds about a quarter of the first one's error
_ELEMENTWISE = (aten.add_, aten.sub_, aten.mul_, aten.div_)


def successor(format: str, columns: int) -> str:
    """What a weight in a format with no encoder becomes when it is changed."""
    bits = {name: lookup(name).block_bits / lookup(name).block for name in (format, *_SUCCESSORS)}
    fitting = [name for name in _SUCCESSORS if lookup(name).fits(columns)]
    return next((name for name in fitting if bits[name] >= bits[format] + _MORE_BITS), "q8_0")


def _owner(weight: QuantTensor) -> QuantTensor:
    """The tensor whose `.data` this is, or else itself."""
    origin = weight._origin
    return _owner(origin) if origin is not None and origin._packed is weight._packed else weight


def _may_change_format(weight: QuantTensor) -> bool:
    """Not through an alias, since the weight that it is an alias of would miss the write."""
    return not (owner := _owner(weight))._is_alias or isinstance(owner, nn.Parameter)


def _changed_rows(old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
    """Values that were read in 16 bits and written back are no change."""
    changed = torch.ones(len(new), dtype=torch.bool, device=new.device)
    shared = min(len(old), len(new))
    for seen_as in {dtype, new.dtype} if new.is_floating_point() else {dtype}:
        changed[:shared] &= (new[:shared] != old[:shared].to(seen_as)).any(-1)
    return changed


def _is_adding_an_adapter() -> bool:
    """Trained tokens replace their rows, and a tied head does so again, to the same codes."""
    layer = merging_layer()
    return layer is not None and "token_indices" not in vars(layer)


def _rounded(
    weight: QuantTensor, change: Change, sums: Tally, may_move: bool, format: str | None = None
) -> QuantTensor:
    """The changed weight. A matrix may gain or lose rows. One matrix at a time is in floats."""
    format, columns = format or weight.format, weight._description[2]
    results = []
    for number, matrix in enumerate(matrices(weight)):
        old = matrix.dequantize(torch.float32)
        new = change(number, old).detach().to(old.device)
        held = old.new_zeros((len(new), record_bytes(format, columns)), dtype=torch.uint8)
        changed = _changed_rows(old, new, weight.dtype)
        if format == weight.format:
            held[: len(old)] = records(matrix)[: len(new)]
        else:
            changed.fill_(True)
        if changed.any():
            if may_move and not lookup(format).encoder:
                moved = _rounded(weight, change, sums, False, successor(format, columns))
                sums.moves[format, moved.format] += 1
                return moved
            values = new[changed].float()
            if format == weight.format and old.shape == new.shape and _is_adding_an_adapter():
                values = on_the_grid(old[changed], values, lookup(format))
            rows = quantize(values, format)
            held[changed] = records(rows)
            if len(old) == len(new):
                old = old[changed]
                sums.add(new[changed] - old, rows.dequantize() - old)
        results.append(held)
    stacked = torch.stack(results).view(*weight.shape[:-2], *results[0].shape)
    return from_records(stacked, format, columns, weight.dtype)


def _updated(weight: QuantTensor, change: Change, may_move: bool) -> QuantTensor:
    if (before := unmerged(weight)) is not None:
        return before
    with tally() as sums:
        new = _rounded(weight, change, sums, may_move)
        sums.weights += 1
    return new


def _store(target: QuantTensor, new: QuantTensor) -> None:
    def write() -> None:
        target._packed.copy_(new._packed)
        target._scales.copy_(new._scales)
        # Dispatch is below autograd here; this lets a pending backward pass notice the write.
        torch.autograd.graph.increment_version(target._packed)

    def rebind() -> None:
        for each in (owner, target):
            each._packed, each._scales = new._packed, new._scales
            each._description = new._description

    note_merge(owner := _owner(target), new)
    finish(write if new.format == target.format else rebind)


def _each_matrix(values: Tensor) -> Change:
    stack = values.reshape(-1, *values.shape[-2:]) if values.dim() != 3 else values
    return lambda number, old: stack[number]


def _floats(value: Any) -> Any:
    return value.dequantize(torch.float32) if isinstance(value, QuantTensor) else value


def _has_no_values(weight: QuantTensor) -> bool:
    return weight.is_meta or not weight.numel()


def _on_a_copy(op: Any, target: QuantTensor, *args: Any, **kwargs: Any) -> tuple[Any, Change]:
    """The memory that `target` lies in, and what `op` makes of its values."""
    part, geometry = target.covered() if isinstance(target, QuantView) else (target, None)
    values = part.dequantize(torch.float32)
    is_float = [isinstance(arg, Tensor) and arg.is_floating_point() for arg in args]
    args = tuple(_floats(a).float() if cast else a for a, cast in zip(args, is_float, strict=True))
    op(values if geometry is None else values.as_strided(*geometry), *args, **kwargs)
    return part, _each_matrix(values)


def update(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In-place arithmetic. It is done in FP32, and reports what rounding has left of it."""
    if not isinstance(target, QuantTensor):
        return NotImplemented
    if _has_no_values(target):
        return target
    if type(target) is QuantTensor and op.overloadpacket in _ELEMENTWISE:
        other, *rest = map(_floats, args)
        each = _each_matrix(other.expand(target.shape)) if isinstance(other, Tensor) else None

        def change(number: int, old: Tensor) -> Tensor:
            return op(old.clone(), each(number, old) if each else other, *rest, **kwargs)  # type: ignore[no-any-return]

        part = target
    else:
        part, change = _on_a_copy(op, target, *args, **kwargs)  # type: ignore[assignment]
    _store(part, _updated(part, change, _may_change_format(part)))
    return target


def _copy_into_view(target: QuantView, source: Tensor) -> None:
    is_alike = has_whole_rows(source) and has_whole_rows(target) and source.shape == target.shape
    if is_alike and source.format == target.format:  # type: ignore[attr-defined]
        part, geometry = target.covered()
        held = records(part)
        held.flatten(0, -2)[row_numbers(part, geometry)] = records(source).to(held.device)  # type: ignore[arg-type]
        return _store(part, from_records(held, part.format, part.shape[-1], part.dtype))
    part, change = _on_a_copy(aten.copy_.default, target, source)
    _store(part, _rounded(part, change, Tally(), may_move=False))


def _copy_out(target: Tensor, source: QuantTensor, non_blocking: bool) -> Tensor:
    """A state dict's weight may be arranged for its own layer, and not as a float one has it."""
    order = Arrangement("transposed" in source._settings, tiles=source._settings.get("tiles"))
    return target.copy_(order.to_float(source.dequantize(torch.float32)), non_blocking)


def _from_floats(target: QuantTensor, source: Tensor) -> QuantTensor:
    if _has_no_values(target) or source.is_meta:
        return quantize(source.to(target.device), target.format)
    change, may_move = _each_matrix(source), bool(peft_frames()) and _may_change_format(target)
    if merging_layer() is not None:
        return _updated(target, change, may_move)
    new = _rounded(target, change, own := Tally(), may_move)
    with tally() as sums:
        sums.moves += own.moves
    return new


def copy_into(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantTensor):
        return _copy_out(target, source, non_blocking)
    if isinstance(target, QuantView):
        if not _has_no_values(target):
            _copy_into_view(target, source)
        return target
    if source.shape != target.shape:
        raise ValueError(
            f"a QuantTensor of shape {tuple(target.shape)} can be overwritten only by a tensor of "
            f"that shape, got {tuple(source.shape)}"
        )
    if not has_whole_rows(source):
        source = _from_floats(target, _floats(source))
    elif source.format != target.format and not (merging_layer() and _may_change_format(target)):
        raise ValueError(
            f"a {target.format} weight cannot take {source.format} values: quantize both to one "
            "format, load with assign=True, or copy from dequantize() to round a second time"
        )
    _store(target, source.to(target.device))
    return target


def new_data(weight: QuantTensor, other: Any) -> QuantTensor:
    """What `weight.data = other` makes of the weight."""
    if isinstance(weight, QuantView):
        raise unsupported("giving other data to a view")
    if has_whole_rows(other):
        new = other.gathered() if isinstance(other, QuantView) else other
    else:
        check_plain(other := _floats(other), "the data of a QuantTensor")
        has_values = not (_has_no_values(weight) or _has_no_values(other))
        same_rows = other.dim() == weight.dim() and other.shape[-1] == weight.shape[-1]
        if has_values and same_rows and other.shape[:-2] == weight.shape[:-2]:
            new = _updated(weight, _each_matrix(other), may_move=True)
            new = new.to(other.device, other.dtype)
        else:
            new = quantize(other, weight.format)
    if new._packed is not weight._packed:
        note_merge(weight, new)
    return new  # type: ignore[no-any-return]
