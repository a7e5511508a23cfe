"""Brings attention's operands, of any rank that torch takes, to the 4-D ones of the kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _match_heads(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives key and value one number of heads, which divides query's."""
    counts = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = counts[0] if enable_gqa or counts[0] != 1 else counts[1 if counts[1] != 1 else 2]
    for n in counts[1:]:
        if n != heads and n != 1 and not (enable_gqa and n > 0 and heads % n == 0):
            rule = (
                "divide that of query" if enable_gqa else "be query's or 1, unless enable_gqa=True"
            )
            raise ValueError(
                f"the number of heads of key and value must {rule}; query has {counts[0]}, key "
                f"{counts[1]} and value {counts[2]}"
            )

    def widen(x: Tensor, n: int) -> Tensor:
        if x.shape[-3] == n or x.shape[-3] == 1:
            return x.expand(*x.shape[:-3], n, -1, -1)
        return x.repeat_interleave(n // x.shape[-3], -3)

    kv_heads = counts[1]
    if counts[1] != counts[2]:
        kv_heads = counts[2] if counts[1] == 1 else counts[1] if counts[2] == 1 else heads
    return widen(query, heads), widen(key, kv_heads), widen(value, kv_heads)


def _over_batches(
    attend: Callable[..., Tensor], batch: tuple[int, ...], operands: list[Any]
) -> Tensor:
    """Calls `attend` on 4-D views of operands whose leading sizes broadcast to `batch`.

    Those after the first three may be None.
    """
    count = math.prod(batch)
    sizes = [math.prod(x.shape[:-3]) for x in operands if x is not None]
    if count == 0 or all(size == count or size == 1 for size in sizes):
        flat = [x.expand(*batch, -1, -1, -1).reshape(count, *x.shape[-3:]) for x in operands[:3]]
        # A mask keeps its own size, so that its gradient does too.
        flat += [x if x is None else x.flatten(0, -4)[:count] for x in operands[3:]]
        output = attend(*flat)
        return output.view(*batch, *output.shape[1:])
    # One stride cannot walk an operand that is shared along only some of the dimensions.
    parts = [
        [x if x is None else x[i if x.shape[0] > 1 else 0] for x in operands]
        for i in range(batch[0])
    ]
    return torch.stack([_over_batches(attend, batch[1:], part) for part in parts])


def broadcast(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    balance: Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    """`balance` has the key's leading sizes."""
    given: list[Any] = [query, key, value, mask, balance]
    rank = max(query.dim(), key.dim(), value.dim())
    operands: list[Any] = [x if x is None else x[(None,) * (max(rank, 4) - x.dim())] for x in given]
    batch = list(operands[0].shape[:-3])
    for x in operands[1:3]:
        batch = [b if a == 1 else a for a, b in zip(batch, x.shape[:-3], strict=True)]
    for name, x, original in zip(("query", "key", "value", "attn_mask"), operands, given):  # noqa: B905
        if x is None:
            continue
        sizes = zip(x.shape[:-3], batch, strict=False)
        if original.dim() > rank or not all(n == size or n == 1 for n, size in sizes):
            raise ValueError(
                f"{name} must broadcast with the other inputs, whose batch sizes are "
                f"{tuple(batch[: max(rank - 3, 0)])}; got shape {tuple(original.shape)}"
            )
    operands[:3] = _match_heads(operands[0], operands[1], operands[2], enable_gqa)
    output = _over_batches(attend, tuple(batch), operands)
    return output.view(output.shape[-rank:])
