"""The ops for tensors on MPS. None waits for the GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchqkern._backends.layout import head_dim
from torchqkern._backends.mps import layout
from torchqkern._backends.mps.attention import Attend, Logits, eights_for, paged_capacity
from torchqkern._backends.mps.bounds import CheckIndices, CheckPaging, PagedSizes
from torchqkern._backends.mps.layout import padded_rows, with_dense_rows
from torchqkern._backends.mps.products import Combine, Gate, product_for
from torchqkern._backends.mps.rows import MAX_RANK, Decode, Hadamard, Write
from torchqkern._backends.mps.shader import check_count
from torchqkern._backends.schemas import FfnArguments, checks
from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES

_WORD = 4  # the widest alignment that a block needs


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _aligned(packed: Tensor) -> Tensor:
    return packed.clone() if packed.storage_offset() % _WORD else packed


def _stored(rows: Tensor, format: str) -> Tensor:
    return with_dense_rows(rows, math.gcd(KV_BLOCK_BYTES.get(format, 1), _WORD))


def _in_range(argument: str, indices: Tensor, end: int) -> Tensor:
    """`indices` made contiguous, with their check queued."""
    indices = indices.contiguous()
    CheckIndices(argument).run(indices, end)
    return indices


def _check_mode(activations: str | None) -> None:
    if activations == "int8":  # simdgroup matrices hold floats alone, so it would gain nothing
        raise RuntimeError("activations must be 'float' or None on MPS, got 'int8'")


def _decode(
    data: Tensor, scales: Tensor | None, ids: Tensor | None, format: str, out: Tensor
) -> Tensor:
    check_count(out.shape[:-1].numel(), "the result")
    if out.numel():
        data = data if data.dim() <= MAX_RANK else data.flatten(0, -MAX_RANK)
        Decode(format).run(data, _dense(scales), ids, out)
    return out


def dequantize(
    packed: Tensor, scales: Tensor, format: str, rows: int, columns: int, dtype: torch.dtype
) -> Tensor:
    out = packed.new_empty((*packed.shape[:-2], rows, columns), dtype=dtype)
    return _decode(padded_rows(_aligned(packed))[..., :rows, :], scales, None, format, out)


def embedding(ids: Tensor, packed: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    format, rows, columns, dtype = rest
    ids = _in_range("ids", ids, rows)
    out = packed.new_empty((*ids.shape, columns), dtype=dtype)
    return _decode(padded_rows(_aligned(packed))[:rows], scales, ids, format, out)


def _multiply(
    x: Tensor, weight: tuple[Any, ...], bias: Tensor | None, ids: Tensor | None, y: Tensor
) -> None:
    """weight: (packed, scales, format, ...); the rest as Product takes them."""
    if count := y.numel():
        packed, scales, format = weight[:3]
        experts = None if ids is None else packed.shape[0]
        kernel = product_for(format, x.dtype, count // y.shape[-1], experts)
        kernel.run(x, _aligned(packed), scales.contiguous(), bias, ids, y)


def linear(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    format, rows, _, activations = rest
    _check_mode(activations)
    y = x.new_empty((*x.shape[:-1], rows))
    _multiply(x.contiguous(), (packed, scales, format), _dense(bias), None, y)
    return y


def moe_matmul(x: Tensor, expert_ids: Tensor, *rest: Any) -> Tensor:
    *_, rows, _, activations = rest
    _check_mode(activations)
    y = x.new_empty((*expert_ids.shape, rows))
    _multiply(x.contiguous(), rest, None, _in_range("expert_ids", expert_ids, len(rest[0])), y)
    return y


def moe_ffn(*rest: Any) -> Tensor:
    """What lies between the products is FP32, so the result is rounded once."""
    a = FfnArguments(*rest)
    _check_mode(a.activations)
    x, inner = a.x.contiguous(), a.intermediate_size
    ids = _in_range("expert_ids", a.expert_ids, len(a.gate))
    *first, down = a.weights()
    gate_up, gated, outputs = (
        x.new_empty((ids.numel(), width), dtype=torch.float32)
        for width in (2 * inner, inner, x.shape[1])
    )
    bias = _dense(a.gate_up_bias)
    if len(first) == 1:
        _multiply(x, first[0], bias, ids, gate_up)
    else:
        for weight, own in zip(first, (slice(0, inner), slice(inner, None)), strict=True):
            _multiply(x, weight, None if bias is None else bias[:, own], ids, gate_up[:, own])
    Gate().run(gate_up, a.activation, a.alpha, a.limit, gated)
    _multiply(gated, down, _dense(a.down_bias), ids, outputs)
    y = x.new_empty(x.shape)
    Combine().run(outputs, ids, a.router_weights.contiguous(), y)
    return y


def _attend(
    query: Tensor,
    cache: tuple[Any, ...],
    mask: Tensor | None,
    sinks: Tensor | None,
    paging: tuple[Tensor, ...],
    options: Logits,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """query: (B, Hq, L, D), or with `paging`, (T, Hq, D)."""
    key, value, key_format, value_format = cache
    shape, dims = query.shape[:-1], (query.shape[-1], head_dim(value, value_format))
    check_count(shape.numel(), "query")
    results = query.new_empty((*shape, dims[1])), query.new_empty(shape, dtype=torch.float32)
    if shape.numel() == 0:
        return results
    query, (out, logsumexp) = with_dense_rows(query), results
    offsets = _dense(offsets)
    if paging:
        offsets = None if offsets is None else offsets.T[None]
        query, out, logsumexp = (t.transpose(0, 1)[None] for t in (query, out, logsumexp))
    rows = query.shape[2] * query.shape[1] // key.shape[1] // (len(paging[0]) if paging else 1)
    formats, eights = (key_format, value_format), eights_for(rows, *dims)
    Attend(query.dtype, *formats, *dims, eights, bool(paging)).run(
        *(query, _stored(key, key_format), _stored(value, value_format), mask, _dense(sinks)),
        *(paging or (None, None, None)),
        *(options, out, logsumexp, offsets),
    )
    return results


def attention(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    cache, (mask, sinks) = rest[:4], rest[4:6]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], cache[0].shape[2])
    return _attend(query, cache, mask, sinks, (), Logits(*rest[6:-1]), rest[-1])


def paged_attention(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    sinks, scale, softcap, window, key_mask, offsets, rotation = rest[7:]
    if key_mask is not None:
        key_mask = key_mask[:, None, None].expand(-1, query.shape[1], len(query), -1)
    pool, paging = rest[0], (rest[4], rest[5].contiguous(), rest[6].contiguous())
    capacity = paged_capacity(paging[0], pool, key_mask)
    CheckPaging().run(*paging, PagedSizes(len(query), capacity, window, pool.shape[2], len(pool)))
    options = Logits(scale, softcap, "lower_right", window)
    # Before its rotation, an output can be larger than FP16 holds.
    wide = query.float() if rotation and query.dtype == torch.float16 else query
    out, logsumexp = _attend(wide, rest[:4], key_mask, sinks, paging, options, offsets)
    return hadamard(out, rotation).to(query.dtype) if rotation else out, logsumexp


def kv_write(cache: Tensor, rows: Tensor, format: str) -> None:
    if cache.dim() > MAX_RANK:
        for own_cache, own_rows in zip(cache, rows, strict=True):
            kv_write(own_cache, own_rows, format)
    elif rows.numel():
        check_count(rows.shape[:-1].numel(), "rows")
        Write(format).run(with_dense_rows(rows), None, cache)


def kv_write_slots(pool: Tensor, rows: Tensor, slots: Tensor, format: str) -> None:
    capacity = pool.shape[0] * pool.shape[2]
    check_count(max(capacity, rows.shape[:-1].numel()), "pool and rows")
    slots = _in_range("slots", slots, capacity)
    if rows.numel() and pool.numel():
        Write(format).run(with_dense_rows(rows), slots, pool)


def kv_read(cache: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    out = cache.new_empty((*cache.shape[:-1], head_dim(cache, format)), dtype=dtype)
    if format in KV_DTYPES:
        return out.copy_(cache)
    return _decode(_stored(cache, format), None, None, format, out)


def hadamard(x: Tensor, block: int) -> Tensor:
    y = x.new_empty(x.shape)
    Hadamard(block).run(x.contiguous(), y)
    return y


def _checked(body: Callable[..., Any]) -> Callable[..., Any]:
    name = body.__name__
    check = getattr(checks, name).default
    defaults = tuple(argument.default_value for argument in check._schema.arguments)

    def kernel(*given: Any) -> Any:
        check(*given)
        return body(*given, *defaults[len(given) :])  # which the dispatcher leaves out

    return kernel


_BODIES: list[Callable[..., Any]] = [
    *(layout.pack, layout.unpack, dequantize, embedding, linear, moe_matmul, moe_ffn),
    *(attention, paged_attention, kv_write, kv_write_slots, kv_read, hadamard),
]
KERNELS = {body.__name__: _checked(body) for body in _BODIES}
