"""The QuantTensor that a cache gives for its keys or values: a view of its rows, as they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchqkern._formats import KV_DTYPES
from torchqkern._kv.checks import check_device
from torchqkern._kv.encoding import Encoding
from torchqkern._weights.tensor import QuantTensor, check_dtype, outside_inference_mode

aten = torch.ops.aten


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"the quantized keys or values of a cache do not support {what}: give them to "
        "torchqkern.scaled_dot_product_attention, or call dequantize(). With transformers, load "
        'the model with attn_implementation="torchqkern"'
    )


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any) -> NoReturn:
        raise _unsupported(what)

    return refuse


class KVTensor(QuantTensor):
    """Shape (..., positions, head_dim). A weight is repacked; these rows are plain GGML blocks."""

    _rows: Tensor
    _encoding: Encoding  # but for its balance, which torch.compile must see as an inner tensor
    _balance: Tensor | None

    @staticmethod
    def __new__(
        cls: type[KVTensor],
        rows: Tensor,
        format: str,
        head_dim: int,
        padding: int,
        rotation: int,
        balance: Tensor | None,
        dtype: torch.dtype,
    ) -> KVTensor:
        return _wrap(rows, Encoding(format, head_dim, padding, rotation, balance), dtype)

    _packed = _scales = _description = property(_refusal("being a weight"))  # type: ignore[assignment]
    data = property(Tensor.detach, _refusal("being written"))  # type: ignore[assignment]
    __reduce_ex__ = storage = _refusal("being saved")

    @property
    def format(self) -> str:
        return self._encoding.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._rows.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, with the cache's padding and rotation undone."""
        dtype = self.dtype if dtype is None else dtype
        if dtype != torch.float64:
            check_dtype(dtype, "dtype")
        return self._encoding.with_balance(self._balance).decode(self._rows, dtype)

    def to_ggml(self) -> Tensor:
        if self._encoding.padding or self._encoding.rotation:
            raise ValueError(
                "to_ggml needs a cache that neither pads nor rotates its rows: make one with "
                "rotate=False, and a head size that is a multiple of 32"
            )
        return self._rows.clone(memory_format=torch.contiguous_format)

    def is_shared(self) -> bool:
        return self._rows.is_shared()

    def __deepcopy__(self, memo: dict[int, Any]) -> KVTensor:
        return memo.setdefault(id(self), _copy(self))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        inner = ["_rows"] if self._balance is None else ["_rows", "_balance"]
        return inner, (*self._encoding[:-1], self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> KVTensor:
        return KVTensor(inner["_rows"], *context[:-1], inner.get("_balance"), context[-1])  # type: ignore[call-arg]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS and isinstance(args[0], KVTensor):
            return _HANDLERS[func](*args, **kwargs)
        if func is aten.copy_.default and not isinstance(args[0], KVTensor):
            return args[0].copy_(args[1].dequantize(torch.float32))
        result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise _unsupported(str(func))
        return result


def _wrap(rows: Tensor, encoding: Encoding, dtype: torch.dtype) -> KVTensor:
    shape = list(rows.shape)
    shape[-1] = encoding.head_dim
    with outside_inference_mode():
        self = Tensor._make_wrapper_subclass(KVTensor, shape, dtype=dtype, device=rows.device)
    torch._C._set_throw_on_mutable_data_ptr(self)
    self._rows, self._encoding, self._balance = rows, encoding.with_balance(None), encoding.balance
    return self


def _alias(x: KVTensor) -> KVTensor:
    return KVTensor(x._rows, *x._encoding.with_balance(x._balance), x.dtype)


def _copy(
    x: KVTensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> KVTensor:
    if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
        raise _unsupported("pinned memory or a sparse layout")
    dtype, device = dtype or x.dtype, torch.device(device or x.device)
    check_dtype(dtype, "the dtype of a QuantTensor")
    check_device(device, "keys and values")
    balance = None if x._balance is None else x._balance.to(device)
    return KVTensor(x._rows.to(device, copy=True), *x._encoding.with_balance(balance), dtype)


def _whole_rows(op: Callable[..., Tensor]) -> Callable[..., KVTensor]:
    def index(x: KVTensor, dim: int = 0, *rest: Any) -> KVTensor:
        if dim in (-1, x.dim() - 1):
            raise _unsupported("indexing within a row")
        rows, balance = op(x._rows, dim, *rest), x._balance
        if balance is not None and balance.shape[dim] == x.shape[dim]:
            balance = op(balance, dim, *rest)
        elif balance is not None and rows.dim() < x.dim():  # all positions share it
            balance = balance.squeeze(dim)
        return KVTensor(rows, *x._encoding.with_balance(balance), x.dtype)

    return index


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _copy,
    aten.alias.default: _alias,
    aten.clone.default: _copy,
    aten.dequantize.self: KVTensor.dequantize,
    aten.detach.default: _alias,
    aten.index_select.default: _whole_rows(aten.index_select.default),
    aten.select.int: _whole_rows(aten.select.int),
    aten.slice.Tensor: _whole_rows(aten.slice.Tensor),
}


def view(rows: Tensor, encoding: Encoding, dtype: torch.dtype) -> Tensor:
    """Stored rows as keys or values: floats as they are, and blocks as a QuantTensor of `dtype`."""
    if encoding.format in KV_DTYPES:
        return rows
    # torch.compile follows only the constructor; a decode step makes two of these in every layer.
    return KVTensor(rows, *encoding, dtype) if is_compiling() else _wrap(rows, encoding, dtype)
