"""Quantized weights, seen as the one float parameter that they were made from.

An adapter is made for that parameter: its shape, and the order of its rows and columns.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchqkern._weights.reading import on_values
from torchqkern._weights.tensor import QuantTensor, outside_inference_mode, unsupported

aten = torch.ops.aten


class Arrangement(NamedTuple):
    """How a float parameter differs from the weights' rows, one weight's after another's."""

    transposed: bool = False
    interleaved: bool = False  # the rows of the two halves alternate
    tiles: tuple[int, ...] | None = None  # as a TiledLinear's

    def to_float(self, values: Tensor) -> Tensor:
        if self.tiles:
            values = values.unflatten(-1, (*self.tiles, -1)).transpose(-3, -2).flatten(-3)
        if self.interleaved:
            values = torch.stack(values.chunk(2, dim=-2), dim=-2).flatten(-3, -2)
        return values.mT.contiguous() if self.transposed else values

    def halves_apart(self, values: Tensor) -> Tensor:
        if not self.interleaved:
            return values
        return torch.cat([values[..., ::2, :], values[..., 1::2, :]], dim=-2)

    def from_float(self, values: Tensor) -> Tensor:
        values = self.halves_apart(values.mT if self.transposed else values)
        if self.tiles:
            values = values.unflatten(-1, (*self.tiles[::-1], -1)).transpose(-3, -2).flatten(-3)
        return values


class Update(NamedTuple):
    """`scale` times the product of `factors`: stacks, in the float parameter's arrangement."""

    factors: tuple[Tensor, ...]
    scale: float

    def chain(self, arrangement: Arrangement) -> list[Tensor]:
        """As stacks of weights, (experts, out, in), in the order that they meet an input."""
        is_transposed = arrangement.transposed
        stacks = [f.mT for f in self.factors] if is_transposed else list(self.factors[::-1])
        return [*stacks[:-1], arrangement.halves_apart(stacks[-1])]


class Rearranged(Tensor):
    """Adding to a stack, as an adapter does at each step, only notes the update in `updates`."""

    parts: tuple[QuantTensor, ...]
    arrangement: Arrangement
    updates: tuple[Update, ...]

    @staticmethod
    def __new__(
        cls: type[Rearranged],
        parts: tuple[Any, ...],
        arrangement: Arrangement,
        updates: tuple[Update, ...] = (),
    ) -> Rearranged:
        *stack, _, columns = parts[0].shape
        matrix = sum(part._description[1] for part in parts), columns
        shape = *stack, *(matrix[::-1] if arrangement.transposed else matrix)
        with outside_inference_mode():
            self = Tensor._make_wrapper_subclass(
                cls, shape, dtype=parts[0].dtype, device=parts[0].device
            )
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.parts, self.arrangement, self.updates = parts, arrangement, updates
        return self

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        parts = [part.dequantize(dtype) for part in self.parts]
        values = self.arrangement.to_float(parts[0] if len(parts) == 1 else torch.cat(parts, -2))
        for factors, scale in self.updates:
            values = values + scale * (factors[0] @ factors[1] if factors[1:] else factors[0])
        return values

    def _pieces(self, other: Tensor) -> list[tuple[QuantTensor, Tensor]]:
        """Each weight, with its part of a tensor that is arranged as this one."""
        if isinstance(other, Rearranged) and len(other.parts) == len(self.parts):
            return list(zip(self.parts, other.parts, strict=True))
        values = other.dequantize() if isinstance(other, Rearranged) else other
        rows = [part._description[1] for part in self.parts]
        pieces = self.arrangement.from_float(values.expand(self.shape)).split(rows, dim=-2)
        return list(zip(self.parts, pieces, strict=True))

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, other: Tensor) -> None:
        for part, piece in self._pieces(other):
            part.data = piece

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Rearranged({self.parts}, {self.arrangement})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (update := _as_update(func, args, kwargs)) is not None:
                return cls(args[0].parts, args[0].arrangement, (*args[0].updates, update))
            held = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
            # Here, above autograd, so that the updates get their gradients.
            if func is F.linear or (any(x.updates for x in held) and func.__name__ != "__get__"):
                args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                return cls(first.parts, first.arrangement)
            if func is aten.t.default and first.dim() == 2:
                order = first.arrangement
                return cls(first.parts, order._replace(transposed=not order.transposed))
            if func in (aten.clone.default, aten._to_copy.default):
                return cls(tuple(func(part, **kwargs) for part in first.parts), first.arrangement)
            if func is aten.set_.source_Tensor and args[1] is first:  # as parametrize does
                return first
            if func in (aten.add_.Tensor, aten.sub_.Tensor, aten.copy_.default):
                for part, piece in first._pieces(torch.as_tensor(args[1])):
                    func(part, piece, *args[2:], **kwargs)
                return first
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            raise unsupported(f"{func} of a weight whose layer has rearranged it")
        return on_values(func, args, kwargs, cls)


def _as_update(func: Any, args: Any, kwargs: dict[str, Any]) -> Update | None:
    if func not in (torch.baddbmm, torch.add, Tensor.add, Tensor.__add__):
        return None
    stack, *factors = args
    if not isinstance(stack, Rearranged) or stack.dim() != 3 or kwargs.keys() - {"alpha"}:
        return None
    if not factors or any(type(factor) not in (Tensor, torch.nn.Parameter) for factor in factors):
        return None
    if func is not torch.baddbmm:
        factors = [factors[0].expand(stack.shape)]
    return Update(tuple(factors), kwargs.get("alpha", 1))
