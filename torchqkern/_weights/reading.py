"""Ops that only read a quantized weight.

Products, lookups of rows and `cat` work on the codes. Any other op gets the dequantized values.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern._ops.library import ops
from torchqkern._weights.adapters import merging_layer
from torchqkern._weights.rows import from_records, records
from torchqkern._weights.tensor import QuantTensor, unsupported
from torchqkern._weights.view import has_whole_rows, transposed

aten = torch.ops.aten


def values_for(op: object, weight: Any) -> Tensor:
    if merging_layer() is None:  # a merge makes its own report
        # From this one line, so that Python shows it once for each op.
        warnings.warn(
            f"{op} has no quantized kernel, so each call dequantizes the weight that it reads; "
            "call dequantize() to do that once",
            stacklevel=1,
        )
    return weight.dequantize()  # type: ignore[no-any-return]


def _shape_alone(weight: Tensor) -> Tensor:
    return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if op.namespace == "c10d":  # whose schemas do not say what they write
        return tree_leaves((args, kwargs))
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in arguments if each.is_write])


def on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any], kind: Any = QuantTensor) -> Any:
    """Runs `op` with plain tensors in place of those of this kind, unless it writes to one."""
    if any(isinstance(tensor, kind) for tensor in _written(op, args, kwargs)):
        raise unsupported(str(op), writes=True)
    name = op.overloadpacket.__name__
    is_factory = op.namespace == "aten" and (name.startswith("new_") or name.endswith("_like"))
    plain = _shape_alone if is_factory else lambda weight: values_for(op, weight)
    args, kwargs = tree_map_only(kind, plain, (args, kwargs))
    return op(*args, **kwargs)


def _is_activation(x: Tensor) -> bool:
    return not isinstance(x, QuantTensor) and x.dtype in FLOAT_DTYPES and x.layout == torch.strided


def _times(x: Tensor, weight: Any) -> Tensor | None:
    """x @ weight for two matrices, if a kernel does that."""
    if not isinstance(weight, QuantTensor) or not _is_activation(x):
        return None
    if (x.dim(), weight.dim()) != (2, 2) or x.shape[1] != weight.shape[0] or not weight.numel():
        return None
    if has_whole_rows(weight):
        return ops._linear_backward(x, weight._packed, weight._scales, *weight._description, None)
    if has_whole_rows(weight := transposed(weight)):
        return ops.linear(x, weight._packed, weight._scales, None, *weight._description, None)
    return None


def _product(a: Tensor, b: Tensor) -> Tensor | None:
    if (a.dim(), b.dim()) == (3, 3):  # matmul repeats one matrix for a batch of the other side
        if isinstance(a, QuantTensor):
            result = None if isinstance(b, QuantTensor) else _product(b.mT, transposed(a))
            return None if result is None else result.mT.contiguous()
        if len(a) != len(b) or not len(a) or (len(b) > 1 and b.stride(0)):
            return None
        result = _times(a.flatten(0, 1), b[0])
        return None if result is None else result.unflatten(0, a.shape[:2])
    if isinstance(a, QuantTensor) and (a.dim(), b.dim()) == (2, 2):
        result = _times(b.T, transposed(a))
        return None if result is None else result.T.contiguous()
    return _times(a, b)


def multiply(op: Any, *args: Any, **kwargs: Any) -> Any:
    """mm, bmm and addmm, in place or with `out` too."""
    name = op.overloadpacket.__name__
    addend = args[0] if name.startswith("addmm") else None
    a, b = args[:2] if addend is None else args[1:3]
    out = addend if name == "addmm_" else kwargs.get("out")
    if isinstance(addend, QuantTensor) or isinstance(out, QuantTensor):
        return NotImplemented
    if "dtype" in op._overloadname and args[-1] != torch.float32:  # `out_dtype`
        return NotImplemented
    if "dtype" in op._overloadname:
        a, b = (x if isinstance(x, QuantTensor) else x.float() for x in (a, b))
    if a.dim() != (3 if name == "bmm" else 2) or (result := _product(a, b)) is None:
        return NotImplemented
    if addend is not None:
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        result = result if alpha == 1 else result.mul_(alpha)
        result = result if beta == 0 else result.add_(addend, alpha=beta)
    if out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def matrix_vector(weight: Tensor, x: Tensor) -> Any:
    result = _product(weight, x[:, None]) if x.dim() == 1 else None
    return NotImplemented if result is None else result[:, 0]


def _rows(weight: Any, ids: Tensor | None) -> Any:
    is_ids = ids is not None and ids.dtype in (torch.int32, torch.int64)
    if not is_ids or not has_whole_rows(weight) or weight.dim() != 2:
        return NotImplemented
    parts = weight._packed, weight._scales, *weight._description
    return ops.embedding(ids.to(weight.device), *parts, weight.dtype)  # type: ignore[union-attr]


def index(weight: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if len(indices) != 1 or (ids := indices[0]) is None or ids.dtype != torch.int64:
        return NotImplemented
    return _rows(weight, torch.where(ids < 0, ids + len(weight), ids))


def index_select(weight: Tensor, dim: int, ids: Tensor) -> Any:
    return _rows(weight, ids) if dim in (0, -2) and ids.dim() == 1 else NotImplemented


def cat(weights: Sequence[Any], dim: int = 0) -> Any:
    if not all(map(has_whole_rows, weights)) or dim in (-1, weights[0].dim() - 1):
        return NotImplemented
    kinds = {(weight.format, weight.shape[-1], weight.dtype) for weight in weights}
    if len(kinds) > 1:
        return NotImplemented
    return from_records(torch.cat(list(map(records, weights)), dim), *kinds.pop())


def to_numpy(weight: QuantTensor, *, force: bool = False) -> Any:
    """Read-only, since a write would not reach the weight."""
    array = values_for("numpy", weight).numpy(force=force)
    array.flags.writeable = False
    return array


def to_list(weight: QuantTensor) -> Any:
    return values_for("tolist", weight).tolist()
