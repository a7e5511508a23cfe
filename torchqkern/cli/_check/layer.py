"""The checks of the ops between a layer's products. A float format stands for its dtype."""

from typing import Any

import torch
from torch import Tensor

from torchqkern import reference
from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES
from torchqkern._ops.library import ops
from torchqkern.cli._check.measures import (
    Cases,
    activation_dtypes,
    error_bound,
    relative_error,
)

_ENCODER_SLACK = 1.05


def _randn(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def _moved(device: torch.device, *arguments: Any) -> list[Any]:
    return [x.to(device) if isinstance(x, Tensor) else x for x in arguments]


def _compare(name: str, case: str, device: torch.device, *arguments: Any) -> Cases:
    results = getattr(ops, name)(*_moved(device, *arguments))
    error = max(map(relative_error, results, getattr(reference, name)(*arguments)))
    yield case, error, error_bound(arguments[0].dtype, "float")


def add_norm(format: str, device: torch.device) -> Cases:
    for size in (77, 2304, 8200):
        x, update, *weights = _randn(KV_DTYPES[format], (3, size), (3, size), (size,), (size,))
        arguments = x, update, weights[0], 0.1, weights[1], 0.2, 1.0, 0.5
        yield from _compare("add_norm", f"{size} features", device, *arguments)


def _rope_arguments(dtype: torch.dtype, dim: int, rotated: int) -> tuple[Any, ...]:
    qkv, angles, *weights = _randn(dtype, (3, 8 * dim), (3, rotated), (dim,), (dim,))
    return qkv, angles.cos(), angles.sin(), 4, 2, *weights, 0.1, 1.0


def rope(format: str, device: torch.device) -> Cases:
    for dim, rotated in [(80, 20), (256, 256)]:
        arguments = _rope_arguments(KV_DTYPES[format], dim, rotated)
        yield from _compare("rope", f"heads of {dim}", device, *arguments)


def rope_write(format: str, device: torch.device) -> Cases:
    """Against the device's own rope and kv_write_slots, which have their checks."""
    for dtype, dim in zip(activation_dtypes(device), (80, 256, 128), strict=False):
        width = dim if format in KV_DTYPES else dim + -dim % KV_BLOCK
        row = dim if format in KV_DTYPES else width // KV_BLOCK * KV_BLOCK_BYTES[format]
        rotation, row_dtype = width & -width, KV_DTYPES.get(format, torch.uint8)
        pools = torch.zeros(4, 2, 2, 2, row, dtype=row_dtype, device=device)
        (balance,) = _randn(torch.float32, (3, 2, 2 * dim))
        balance[..., dim:] = balance[..., dim:].round().exp2()
        arguments = _moved(device, *_rope_arguments(dtype, dim, dim))
        slots = torch.tensor([3, -1, 0], device=device)
        rest = slots, format, format, balance.to(device), rotation, rotation, True
        results = ops.rope_write(*arguments, *pools[:2], *rest)

        q, k, v = (x.cpu() for x in ops.rope(*arguments))
        q, k, v, offsets = reference.rows_to_store(q, k, v, balance, *[width] * 2, *[rotation] * 2)
        error = max(map(relative_error, results, (q, offsets)))
        yield f"{dtype}, the query", error, error_bound(dtype, "float")
        for pool, rows in zip(pools[2:], (k, v), strict=True):
            ops.kv_write_slots(pool, rows.float().to(device), slots, format)
        # A last bit can tip the choice between two scales, so the bytes may differ.
        stored = reference.kv_read(pools.cpu(), format).transpose(2, 3).flatten(1, 2)[:, [3, 0]]
        ours, best = (relative_error(x, torch.stack([k, v])[:, ::2]) for x in stored.chunk(2))
        yield (
            f"{dtype}, the pools",
            ours,
            _ENCODER_SLACK * best + error_bound(torch.float32, "float"),
        )


def route(format: str, device: torch.device) -> Cases:
    for tokens, experts in [(1, 128), (5, 7), (40, 7)]:
        shapes = (tokens, 520), (520,), (experts, 520), (1, 520)
        x, weight, router, gate = _randn(KV_DTYPES[format], *shapes)
        arguments = x, weight, 0.1, 1.0, router / 16, 4, True, gate / 16
        yield from _compare("route", f"{tokens} tokens, {experts} experts", device, *arguments)


def _compare_states(name: str, case: str, device: torch.device, at: int, *arguments: Any) -> Cases:
    """For an op that gives one result, and moves the state among its arguments."""
    own = _moved(device, *arguments)
    own[at] = own[at].clone()
    result, expected = getattr(ops, name)(*own), getattr(reference, name)(*arguments)
    yield case, relative_error(result, expected), error_bound(result.dtype, "float")
    error = relative_error(own[at], arguments[at])
    yield f"{case}, the state", error, error_bound(own[at].dtype, "float")


def causal_conv(format: str, device: torch.device) -> Cases:
    for length, taps, gated in [(1, 4, False), (2, 3, True), (19, 4, False)]:
        shapes = (2, length, 141 * (3 if gated else 1)), (2, 141, taps), (141, 1, taps), (141,)
        arguments = *_randn(KV_DTYPES[format], *shapes), not gated, gated
        yield from _compare_states("causal_conv", f"{length} tokens", device, 1, *arguments)


def gated_delta(format: str, device: torch.device) -> Cases:
    for length, key_dim, value_dim in [(1, 128, 128), (35, 20, 43)]:
        widths = 2 * (key_dim + value_dim), 2 * value_dim, 2, 2
        shapes = *((1, length, width) for width in widths), (2,), (2,), (value_dim,)
        *rows, log_rate, step_bias, weight = _randn(KV_DTYPES[format], *shapes)
        (state,) = _randn(torch.float32, (1, 2, key_dim, value_dim))
        arguments = *rows, state, log_rate - 2, step_bias, weight, 1e-3
        yield from _compare_states("gated_delta", f"{length} tokens", device, 4, *arguments)


# Those for each dtype.
CHECKS = {check.__name__: check for check in (add_norm, rope, route, causal_conv, gated_delta)}
