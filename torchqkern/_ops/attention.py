"""The fake kernels and gradients of attention and of the ops around a KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd
from torch.library import register_fake

from torchqkern._formats import KV, KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES, MAX_HEAD_DIM
from torchqkern._ops import attention_backward, autograd  # noqa: F401  (defines an op used here)
from torchqkern._ops.fakes import check_float, check_shape
from torchqkern._ops.library import LIBRARY, ops


def _head_dim(rows: Tensor, format: str, name: str) -> int:
    """Checks stored rows, and gives the number of values in one."""
    if format not in KV:
        raise RuntimeError(f"the format of {name} must be one of {', '.join(KV)}; got {format!r}")
    dtype, block_bytes = KV_DTYPES.get(format, torch.uint8), KV_BLOCK_BYTES.get(format, 1)
    if rows.dtype != dtype or rows.dim() == 0 or rows.shape[-1] % block_bytes:
        raise RuntimeError(
            f"{name} must hold whole rows of {format} as {dtype}, got {rows.dtype} of shape "
            f"{tuple(rows.shape)}"
        )
    return rows.shape[-1] // block_bytes * (1 if format in KV_DTYPES else KV_BLOCK)


def _check_device(first: Tensor, name: str, **others: Tensor | None) -> None:
    for other, tensor in others.items():
        if tensor is not None and tensor.device != first.device:
            raise RuntimeError(
                f"{other} must be on the device of {name}, {first.device}; got {tensor.device}"
            )


def _check_heads(query: Tensor, key: Tensor, key_dim: int, sinks: Tensor | None) -> None:
    heads, kv_heads = query.shape[1], key.shape[1]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads):
        raise RuntimeError(f"query must have a multiple of key's {kv_heads} heads, got {heads}")
    if query.shape[-1] != key_dim:
        raise RuntimeError(f"query must have key's head size, {key_dim}; got {query.shape[-1]}")
    if sinks is not None:
        check_shape(sinks, "sinks", (heads,))
        if not sinks.is_floating_point():
            raise RuntimeError(f"sinks must be floating point, got {sinks.dtype}")


def _check_rank(rank: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise RuntimeError(f"{name} must be {rank}-D, got shape {tuple(tensor.shape)}")


def check_operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_dim: int,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """The devices and shapes that attention takes."""
    _check_device(query, "query", key=key, value=value, mask=mask, sinks=sinks)
    _check_rank(4, query=query, key=key, value=value)
    check_shape(key, "key", (query.shape[0], *key.shape[1:]))
    check_shape(value, "value", (*key.shape[:3], value.shape[3]))
    _check_heads(query, key, key_dim, sinks)
    if mask is None:
        return
    full = (*query.shape[:3], key.shape[2])
    sizes = zip(mask.shape[::-1], full[::-1], strict=False)
    if mask.dim() > 4 or not all(size == wanted or size == 1 for size, wanted in sizes):
        raise RuntimeError(f"mask must broadcast to {full}, got shape {tuple(mask.shape)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"mask must be bool or floating point, got {mask.dtype}")


def _results(query: Tensor, value_dim: int) -> tuple[Tensor, Tensor]:
    check_float(query.dtype, "query")
    for dim in (query.shape[-1], value_dim):
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise RuntimeError(f"a head size must be from 1 to {MAX_HEAD_DIM}, got {dim}")
    rows = query.shape[:-1]
    return query.new_empty((*rows, value_dim)), query.new_empty(rows, dtype=torch.float32)


@register_fake("torchqkern::attention", lib=LIBRARY)
def _fake_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_format: str,
    value_format: str,
    mask: Tensor | None,
    sinks: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    check_operands(query, key, value, _head_dim(key, key_format, "key"), mask, sinks)
    return _results(query, _head_dim(value, value_format, "value"))


@register_fake("torchqkern::paged_attention", lib=LIBRARY)
def _fake_paged_attention(
    query: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    key_format: str,
    value_format: str,
    block_table: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
    key_mask: Tensor | None = None,
    logit_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    pools = {"key_pool": key_pool, "value_pool": value_pool}
    _check_device(query, "query", **pools, block_table=block_table, sinks=sinks)
    _check_device(
        query, "query", query_starts=query_starts, key_lengths=key_lengths, key_mask=key_mask
    )
    _check_rank(4, **pools)
    _check_rank(3, query=query)
    _check_rank(2, block_table=block_table)
    check_shape(value_pool, "value_pool", (*key_pool.shape[:3], value_pool.shape[3]))
    check_shape(query_starts, "query_starts", (block_table.shape[0] + 1,))
    check_shape(key_lengths, "key_lengths", (block_table.shape[0],))
    if key_mask is not None:
        _check_rank(2, key_mask=key_mask)
        check_shape(key_mask, "key_mask", (block_table.shape[0], key_mask.shape[1]))
        if key_mask.dtype != torch.bool:
            raise RuntimeError(f"key_mask must be bool, got {key_mask.dtype}")
    _check_heads(query, key_pool, _head_dim(key_pool, key_format, "key_pool"), sinks)
    return _results(query, _head_dim(value_pool, value_format, "value_pool"))


@register_fake("torchqkern::kv_write", lib=LIBRARY)
def _fake_write(cache: Tensor, rows: Tensor, format: str) -> None:
    _check_device(cache, "cache", rows=rows)
    check_float(rows.dtype, "rows")
    check_shape(rows, "rows", (*cache.shape[:-1], _head_dim(cache, format, "cache")))


@register_fake("torchqkern::kv_write_slots", lib=LIBRARY)
def _fake_write_slots(pool: Tensor, rows: Tensor, slots: Tensor, format: str) -> None:
    _check_device(pool, "pool", rows=rows, slots=slots)
    _check_rank(4, pool=pool)
    _check_rank(1, slots=slots)
    check_float(rows.dtype, "rows")
    check_shape(rows, "rows", (slots.shape[0], pool.shape[1], _head_dim(pool, format, "pool")))


@register_fake("torchqkern::kv_read", lib=LIBRARY)
def _fake_read(cache: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    check_float(dtype, "dtype")
    return cache.new_empty((*cache.shape[:-1], _head_dim(cache, format, "cache")), dtype=dtype)


@register_fake("torchqkern::hadamard", lib=LIBRARY)
def _fake_hadamard(x: Tensor, block: int) -> Tensor:
    check_float(x.dtype, "x")
    if block < 1 or block & (block - 1) or x.dim() == 0 or x.shape[-1] % block:
        raise RuntimeError(
            f"block must be a power of two that divides the last size of x {tuple(x.shape)}, "
            f"got {block}"
        )
    return x.new_empty(x.shape)


class _Attention(torch.autograd.Function):
    """Keeps only its inputs; the backward pass recomputes."""

    TENSORS = 0, 1, 2, 5, 6, 11  # query, key, value, mask, sinks and logit_offsets

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*(args[i] for i in _Attention.TENSORS))
        ctx.options = (*args[3:5], *args[7:11])
        with _AutoDispatchBelowAutograd():
            return ops.attention.default(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        wanted = [needed[i] for i in _Attention.TENSORS]
        found = iter(ops._attention_backward(*grads, *ctx.saved_tensors, *ctx.options, wanted))
        return tuple(next(found) if is_needed else None for is_needed in needed)


class _Hadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: int) -> Tensor:
        ctx.block = block
        with _AutoDispatchBelowAutograd():
            return ops.hadamard.default(x, block)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ops.hadamard(grad, ctx.block), None  # the matrix is symmetric


class _Read(torch.autograd.Function):
    """Only float rows can want a gradient, and reading those is a cast."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        with _AutoDispatchBelowAutograd():
            return ops.kv_read.default(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def _refusing(name: str, reason: str) -> Callable[..., Any]:
    """Runs an op that has no gradient, so that only a backward pass through it is an error."""
    op = getattr(ops, name).default

    class NoGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
            with _AutoDispatchBelowAutograd():
                return tuple(op(*args))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            raise NotImplementedError(reason)

    return NoGradient.apply


autograd.register(
    "_attention_backward",
    _refusing(
        "_attention_backward",
        "torchqkern's attention has second derivatives only for float64 inputs",
    ),
)
paged_attention = autograd.register(
    "paged_attention",
    _refusing(
        "paged_attention",
        "paged attention has no gradient; use torchqkern.scaled_dot_product_attention",
    ),
)
attention = autograd.register("attention", _Attention.apply)
hadamard = autograd.register("hadamard", _Hadamard.apply)
kv_read = autograd.register("kv_read", _Read.apply)
kv_write = autograd.register("kv_write")
kv_write_slots = autograd.register("kv_write_slots")
