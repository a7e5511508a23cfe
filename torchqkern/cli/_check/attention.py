"""The checks of attention, and of the ops around a KV cache."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchqkern import reference
from torchqkern._formats import KV, KV_DTYPES
from torchqkern._ops.library import ops
from torchqkern.cli._check.measures import (
    BF16_ATTENTION_SLACK,
    TOKENS,
    Cases,
    activation_dtypes,
    error_bound,
    mismatch,
    relative_error,
)

_KEYS = 601  # ragged on purpose
# A GPU need not search for its scales exactly as the CPU does.
_ENCODER_SLACK = 1.25


def _randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _write(rows: Tensor, format: str) -> Tensor:
    """Rows as a cache stores them, without the ops that write one."""
    return rows.to(KV_DTYPES[format]) if format in KV_DTYPES else ops.quantize(rows, format)[0]


def kv_rows(format: str, device: torch.device) -> Cases:
    rows, slots = _randn(2, 3, 5, 96), torch.arange(10).flip(0)
    expected = _write(rows, format)
    cache, pool = (torch.zeros_like(expected, device=device) for _ in range(2))
    ops.kv_write(cache, rows.to(device), format)
    if device.type == "cpu" or format in KV_DTYPES:
        yield "kv_write", mismatch(cache, expected), 0
    else:
        ours, best = (
            relative_error(reference.kv_read(x.cpu(), format), rows) for x in (cache, expected)
        )
        yield "kv_write", ours, _ENCODER_SLACK * best
    shuffled = rows.transpose(1, 2).flatten(0, 1)[slots]
    ops.kv_write_slots(pool, shuffled.to(device), slots.to(device), format)
    yield "kv_write_slots", mismatch(pool, cache.cpu()), 0
    read = ops.kv_read(expected.to(device), format, torch.float32)
    yield "kv_read", mismatch(read, reference.kv_read(expected, format)), 0


def hadamard(format: str, device: torch.device) -> Cases:
    x = _randn(7, 256).to(KV_DTYPES[format])
    for block in (2, 32, 256):
        y, expected = ops.hadamard(x.to(device), block), reference.hadamard(x.double(), block)
        yield f"blocks of {block}", relative_error(y, expected), error_bound(x.dtype, "float")


def _kv(format: str, *shape: int) -> tuple[Tensor, Tensor, str, str]:
    """Keys in `format`, and values in the next one."""
    other = KV[(KV.index(format) + 1) % len(KV)]
    key, value = _randn(*shape, 96 + 64).split([96, 64], -1)
    return _write(key, format), _write(value, other), format, other


def _rounds(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.bfloat16 or (dtype == torch.float16 and device.type != "cpu")


def _attends(name: str, case: str, device: torch.device, query: Tensor, *rest: Any) -> Cases:
    expected, _ = getattr(reference, name)(query.double(), *rest)
    moved = [x.to(device) if isinstance(x, Tensor) else x for x in (query, *rest)]
    error = relative_error(getattr(ops, name)(*moved)[0], expected)
    slack = BF16_ATTENTION_SLACK if _rounds(query.dtype, device) else 1
    yield f"{query.dtype}, {case}", error, slack * error_bound(query.dtype, "float")


def dense(format: str, device: torch.device) -> Cases:
    cache = _kv(format, 1, 2, _KEYS)
    for dtype, queries in product(activation_dtypes(device), (1, max(TOKENS))):
        query = _randn(1, 4, queries, 96, seed=1).to(dtype)
        mask = _randn(queries, _KEYS) > -1
        plain, capped = (
            (None, None, 0.1, 0, "none", 0),
            (mask, _randn(4), 0.1, 2, "lower_right", 500),
        )
        yield from _attends("attention", f"{queries} queries", device, query, *cache, *plain)
        yield from _attends(
            "attention", f"{queries} queries, every option", device, query, *cache, *capped
        )


def paged(format: str, device: torch.device) -> Cases:
    pools, table = _kv(format, 12, 2, 16), torch.arange(12).view(4, 3).T
    sequences = table, torch.tensor([0, 1, 41, 44]), torch.tensor([64, 47, 3])
    for dtype in activation_dtypes(device):
        query, options = _randn(44, 4, 96, seed=1).to(dtype), (_randn(4), 0.1, 2, 50)
        yield from _attends(
            "paged_attention", "3 sequences", device, query, *pools, *sequences, *options
        )


def decode(format: str, device: torch.device) -> Cases:
    """A long sequence, whose splits a GPU merges in two levels, beside a short one."""
    table = torch.zeros(2, 50, dtype=torch.int32)
    sequences = table, torch.arange(3), torch.tensor([4 * _KEYS, 9])
    dtypes = [d for d in activation_dtypes(device) if KV_DTYPES.get(format, d) == d]
    for dtype, dim in product(dtypes, (32, 128)):
        pool, query = _write(_randn(1, 1, _KEYS, dim), format), _randn(2, 4, dim, seed=1).to(dtype)
        rest = pool, pool, format, format, *sequences, None, dim**-0.5, 0, 0, None, None, 32
        yield from _attends("paged_attention", f"rotated heads of {dim}", device, query, *rest)


def sizes(format: str, device: torch.device) -> Cases:
    """A GPU has kernels for each: forward for one query and for many, and backward."""
    dtype = KV_DTYPES[format]
    options: Any = format, format, None, None, 0.05, 2, "lower_right", 0
    for dim in (64, 128, 256, 512) if dtype in activation_dtypes(device) else ():
        query, key, value, grad = _randn(4, 1, 1, 130, dim).to(dtype)
        for rows in (query[:, :, :1], query):
            yield from _attends("attention", f"heads of {dim}", device, rows, key, value, *options)
        ours = [x.to(device, copy=True).requires_grad_() for x in (query, key, value)]
        exact = [x.double().requires_grad_() for x in (query, key, value)]
        gradients = (
            torch.autograd.grad(ops.attention(*ours, *options)[0], ours, grad.to(device)),
            torch.autograd.grad(reference.attention(*exact, *options)[0], exact, grad.double()),
        )
        bound = BF16_ATTENTION_SLACK * error_bound(dtype, "float")
        yield f"gradients at heads of {dim}", max(map(relative_error, *gradients)), bound
