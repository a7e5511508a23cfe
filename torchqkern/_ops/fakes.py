"""Fake kernels of the native ops: the shapes that tracing and the meta device need.

Each first runs the real kernels' argument checks, since a mistake that passed here would show only
when a compiled graph runs. Those see a symbolic size at its example value, and add no guard.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.library import register_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from torchqkern._backends.layout import head_dim, packed_shape
from torchqkern._backends.schemas import checks
from torchqkern._formats import lookup
from torchqkern._ops.library import LIBRARY


class _StandIn(Tensor):
    """Has no memory, but unlike a fake tensor, has plain sizes and its device in C++ too."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented  # torch wants one; the checks run with it switched off


def _example(sizes: tuple[Any, ...]) -> list[Any]:
    """None for a size that depends on the contents of a tensor."""
    return [size.node.hint if isinstance(size, SymInt) else size for size in sizes]


def check(name: str, arguments: tuple[Any, ...]) -> None:
    def stand_in(t: Tensor) -> Tensor:
        sizes, strides = _example(t.shape), _example(t.stride())
        return Tensor._make_wrapper_subclass(
            _StandIn, sizes, strides, dtype=t.dtype, device=t.device
        )

    tensors = [t for t in tree_leaves(arguments) if isinstance(t, Tensor)]
    if any(None in _example((*t.shape, *t.stride())) for t in tensors):
        return  # the real kernel is left to check
    stand_ins = tree_map_only(Tensor, stand_in, arguments)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        getattr(checks, name).default(*stand_ins)


def _fake(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function that gives an op's results for sound arguments."""

    def register(results: Callable[..., Any]) -> Callable[..., Any]:
        @register_fake(f"torchqkern::{name}", lib=LIBRARY)
        def kernel(*arguments: Any) -> Any:
            check(name, arguments)
            return results(*arguments)

        return results

    return register


def _stack(packed: Tensor, format: str, rows: int, columns: int) -> torch.Size:
    return packed.shape[: -len(packed_shape(lookup(format), rows, columns, packed.device))]


@_fake("quantize")
def _quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    spec, (*stack, rows, columns) = lookup(format), weight.shape
    return (
        weight.new_empty((*stack, rows, spec.row_bytes(columns)), dtype=torch.uint8),
        weight.new_empty((*stack, spec.scale_count(rows)), dtype=torch.float32),
    )


@_fake("pack")
def _pack(data: Tensor, format: str, columns: int) -> Tensor:
    *stack, rows, _ = data.shape
    return data.new_empty((*stack, *packed_shape(lookup(format), rows, columns, data.device)))


@_fake("unpack")
def _unpack(packed: Tensor, format: str, rows: int, columns: int) -> Tensor:
    stack = _stack(packed, format, rows, columns)
    return packed.new_empty((*stack, rows, lookup(format).row_bytes(columns)))


@_fake("dequantize")
def _dequantize(packed: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    format, rows, columns, dtype = rest
    return packed.new_empty((*_stack(packed, format, rows, columns), rows, columns), dtype=dtype)


@_fake("embedding")
def _embedding(ids: Tensor, *rest: Any) -> Tensor:
    *_, columns, dtype = rest
    return ids.new_empty((*ids.shape, columns), dtype=dtype)


@_fake("linear")
def _linear(
    x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, format: str, rows: int, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


@_fake("moe_matmul")
def _moe_matmul(
    x: Tensor, expert_ids: Tensor, packed: Tensor, scales: Tensor, format: str, rows: int, *_: Any
) -> Tensor:
    return x.new_empty((*expert_ids.shape, rows))


@_fake("fused_linear")
def _fused_linear(x: Tensor, *rest: Any) -> Tensor:
    rows, activation = sum(rest[4]), rest[9]
    return x.new_empty((*x.shape[:-1], rows if activation is None else rows // 2))


@_fake("moe_ffn")
@_fake("fused_moe_ffn")
@_fake("hadamard")
def _like_x(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_fake("attention")
@_fake("paged_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, key_format: str, value_format: str, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = query.shape[:-1]
    output = query.new_empty((*rows, head_dim(value, value_format)))
    return output, query.new_empty(rows, dtype=torch.float32)


@_fake("kv_write")
@_fake("kv_write_slots")
def _write(*_: Any) -> None:
    return None


@_fake("kv_read")
def _kv_read(cache: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return cache.new_empty((*cache.shape[:-1], head_dim(cache, format)), dtype=dtype)


def _if(is_wanted: bool, result: Tensor) -> Tensor:
    return result if is_wanted else result.new_empty(0)


@_fake("add_norm")
def _add_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    update, _, _, weight = rest[:4]
    return tuple(_if(cause is not None, x.new_empty(x.shape)) for cause in (update, weight))


@_fake("rope")
def _rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, *_: Any
) -> tuple[Tensor, ...]:
    counts = heads, kv_heads, kv_heads
    return tuple(qkv.new_empty((qkv.shape[0], n, qkv.shape[1] // sum(counts))) for n in counts)


@_fake("rope_write")
def _rope_write(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows, key_pool, key_format, with_offsets = (qkv.shape[0], rest[2]), rest[8], rest[11], rest[-1]
    offsets = _if(with_offsets, qkv.new_empty(rows, dtype=torch.float32))
    return qkv.new_empty((*rows, head_dim(key_pool, key_format))), offsets


@_fake("route")
def _route(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    top_k, _, shared_gate = rest[-3:]
    ids, weights = (x.new_empty((x.shape[0], top_k), dtype=t) for t in (torch.int32, torch.float32))
    shared = _if(shared_gate is not None, weights.new_empty(x.shape[0]))
    return x.new_empty(x.shape), ids, weights, shared


@_fake("causal_conv")
def _causal_conv(x: Tensor, state: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:2], state.shape[1]))


@_fake("gated_delta")
def _gated_delta(qkv: Tensor, gate: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(gate.shape)
