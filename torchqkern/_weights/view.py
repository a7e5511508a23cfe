"""Views of a quantized weight.

A view is the sizes, strides and offset that it would have in the dequantized weight. Where that is
whole panels or whole matrices, it is a QuantTensor on the same memory. Any other is a QuantView,
which decodes nothing until it is read, and which sees and passes on every write.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchqkern._formats import lookup
from torchqkern._weights.rows import cover, from_records, records, restacked
from torchqkern._weights.tensor import QuantTensor, outside_inference_mode, unsupported


class Geometry(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        """One past its last element."""
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(*self[:2], strict=True))

    def is_dense(self) -> bool:
        steps = (math.prod(self.size[dim + 1 :]) for dim in range(len(self.size)))
        return all(n == 1 or s == step for n, s, step in zip(*self[:2], steps, strict=True))

    def transposed(self) -> Geometry:
        size, stride = ((*each[:-2], *each[:-3:-1]) for each in self[:2])
        return Geometry(size, stride, self.offset)

    def in_rows(self, columns: int) -> Geometry | None:
        """The same with a row as the element, if it is made of whole rows."""
        if len(self.size) < 2 or (self.size[-1], self.stride[-1]) != (columns, 1) or not columns:
            return None
        steps = (s for n, s in zip(self.size[:-1], self.stride, strict=False) if n > 1)
        if any(step % columns for step in (self.offset, *steps)):
            return None
        strides = tuple(s // columns for s in self.stride[:-1])
        return Geometry(self.size[:-1], strides, self.offset // columns)


class QuantView(QuantTensor):
    """One that is made of whole rows can be a weight, by way of a copy at each use."""

    _source: QuantTensor
    _geometry: Geometry

    @staticmethod
    def __new__(cls: type[QuantView], source: QuantTensor, geometry: Geometry) -> QuantView:
        with outside_inference_mode():
            self = Tensor._make_wrapper_subclass(
                cls, *geometry, dtype=source.dtype, device=source.device
            )
        torch._C._set_throw_on_mutable_data_ptr(self)
        self._source, self._geometry = source, geometry
        return self

    def rows(self) -> Geometry | None:
        return self._geometry.in_rows(self._source._description[2])

    def _whole_rows(self) -> Geometry:
        if (rows := self.rows()) is None:
            raise unsupported("this use of a view that is not made of whole rows")
        return rows

    def covered(self) -> tuple[QuantTensor, Geometry]:
        """The part of the source that it needs, and where it lies in that."""
        source, geometry = self._source, self._geometry
        if 0 in geometry.size:
            return source, geometry._replace(offset=0)
        columns = source._description[2]
        part, first = cover(source, geometry.offset // columns, -(-geometry.end // columns))
        return part, geometry._replace(offset=geometry.offset - first * columns)

    def gathered(self) -> QuantTensor:
        """A copy of its rows, with the same codes."""
        self._whole_rows()
        part, geometry = self.covered()
        format, _, columns = part._description
        held = records(part)
        chosen = held.flatten(0, -2)[row_numbers(part, geometry)]
        return from_records(chosen, format, columns, self.dtype)

    _packed = property(lambda self: self.gathered()._packed)  # type: ignore[assignment]

    @property
    def _scales(self) -> Tensor:  # type: ignore[override]
        scales, rows = self._source._scales, self._whole_rows()
        if not lookup(self.format).has_row_scales:
            return scales.new_empty((*rows.size[:-1], 0))
        return scales.clone().as_strided(*rows).contiguous()

    @property
    def _description(self) -> tuple[str, int, int]:  # type: ignore[override]
        return self.format, self._whole_rows().size[-1], self._source._description[2]

    @property
    def format(self) -> str:
        return self._source.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Its share of the source's."""
        return self._source.nbytes * self.numel() // max(1, self._source.numel())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        part, geometry = self.covered()
        values = part.dequantize(dtype)
        chosen = values.as_strided(*geometry)
        return chosen if chosen.numel() >= values.numel() else chosen.clone()

    def share_memory_(self) -> QuantTensor:
        self._source.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._source.is_shared()

    def _apart(self) -> Tensor:
        return self.gathered() if self.rows() else self.dequantize()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._apart())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._apart().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_source"], tuple(self._geometry)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Any], context: tuple[Any, ...], size: Any, stride: Any
    ) -> QuantView:
        return QuantView(inner["_source"], Geometry(*context))


def row_numbers(part: QuantTensor, geometry: Geometry) -> Tensor:
    """Of the rows of `part` that a view of whole rows is made of, in its shape."""
    columns = part._description[2]
    numbers = torch.arange(part.numel() // columns, device=part.device)
    return numbers.as_strided(*geometry.in_rows(columns))  # type: ignore[misc]


def has_whole_rows(tensor: object) -> bool:
    return type(tensor) is QuantTensor or (type(tensor) is QuantView and bool(tensor.rows()))


def view_at(source: QuantTensor, geometry: Geometry) -> QuantTensor:
    rows = geometry.in_rows(source._description[2])
    if rows is not None and rows.is_dense() and 0 not in rows.size:
        part, first = cover(source, rows.offset, rows.end)
        is_all = first == rows.offset and part.numel() == math.prod(geometry.size)
        if is_all and part._description[1] == rows.size[-1]:
            return restacked(part, rows.size[:-1])
    return QuantView(source, geometry)


def _located(weight: QuantTensor) -> tuple[QuantTensor, Geometry]:
    if isinstance(weight, QuantView):
        return weight._source, weight._geometry
    # An alias, so that the view stays as it is if the weight is given other data.
    return restacked(weight, tuple(weight.shape[:-2])), Geometry.of(weight)


def transposed(weight: QuantTensor) -> QuantTensor:
    source, geometry = _located(weight)
    return view_at(source, geometry.transposed())


def take_view(op: Any, weight: QuantTensor, *args: Any, **kwargs: Any) -> Any:
    """Any view op. torch itself works out the result, on a tensor with no memory."""
    source, geometry = _located(weight)
    with _disable_current_modes():
        whole = torch.empty(source.shape, dtype=source.dtype, device="meta")
        result = op(whole.as_strided(*geometry), *args, **kwargs)
        results = [result] if isinstance(result, Tensor) else result
        if any(each.dtype != source.dtype or each.is_neg() for each in results):
            raise unsupported(f"{op}, since it holds no floats to reinterpret")
        places = list(map(Geometry.of, results))
    if any(place.end > source.numel() and 0 not in place.size for place in places):
        raise ValueError(f"{op} reaches past the end of a weight of shape {tuple(source.shape)}")
    views = [view_at(source, place) for place in places]
    return views[0] if isinstance(result, Tensor) else views
