"""The backward pass of attention, in memory that is linear in the lengths.

CUDA has a kernel for the usual calls in 16 bits. Otherwise it takes a few KV heads and queries at a
time, and computes their softmax again over all the keys that they can see. The forward pass's
logsumexp would not do there: on a row masked with a dtype's minimum, rounding takes the log of the
key count out of it.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._backends import cuda
from torchqkern._formats import KV_DTYPES
from torchqkern._ops.library import LIBRARY, ops
from torchqkern.reference.attention import (
    first_position,
    grouped_product,
    hidden_keys,
    scores,
    softmax,
    with_sinks,
)

TILE_LOGITS = 1 << 20
TILE_QUERIES = 128
_FEWEST_QUERIES = 16  # fewer would spend their time adding to the gradients of keys and values

LIBRARY.define(
    "_attention_backward(Tensor grad, Tensor grad_logsumexp, Tensor query, Tensor key, "
    "Tensor value, Tensor? mask, Tensor? sinks, Tensor? logit_offsets, str key_format, "
    "str value_format, float scale, float softcap, str causal, int window, bool[] wanted, "
    "Tensor? output=None, Tensor? logsumexp=None) -> Tensor[]"
)
# CUDA's own, which only that one calls; see csrc/cuda/torch/attention_ops.cpp.
LIBRARY.define(
    "_fused_attention_backward(Tensor grad, Tensor grad_logsumexp, Tensor output, "
    "Tensor logsumexp, Tensor query, Tensor key, Tensor value, Tensor? mask, str format, "
    "float scale, float softcap, str causal, int window, bool with_keys) -> Tensor[]"
)


def may_fuse(query: Tensor, formats: Sequence[str], mask: Tensor | None, offsets: Any) -> bool:
    """Whether the backward pass should be given the forward one's results."""
    return (
        cuda.runs(query)
        and query.dtype != torch.float32
        and all(KV_DTYPES.get(format) == query.dtype for format in formats)
        and (mask is None or mask.dtype == torch.bool)
        and offsets is None
    )


@register_fake("torchqkern::_attention_backward", lib=LIBRARY)
def _fake(grad: Tensor, grad_logsumexp: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(rest[:6], rest[12], strict=True) if wanted]


def _part(mask: Tensor, *index: slice) -> Tensor:
    """A tile of a mask that broadcasts."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[tuple(i if n > 1 else slice(None) for i, n in zip(index, mask.shape, strict=True))]


def _add_over_queries(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total (B, Hkv, S, X) += a (B, Hq, L, S) transposed times b (B, Hq, L, X), over each group."""
    a, b = (x.reshape(total.shape[0] * total.shape[1], -1, x.shape[-1]) for x in (a, b))
    total.view(len(a), *total.shape[2:]).baddbmm_(a.mT, b)


def _finite(x: Tensor) -> Tensor:
    """A hidden key has a weight of zero, and zero times its NaN must be zero."""
    return x.nan_to_num(0, 0, 0)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _in_tiles(
    grad: Tensor,
    grad_logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    offsets: Tensor | None,
    key_format: str,
    value_format: str,
    scale: float,
    softcap: float,
    causal: str,
    window: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of those of query, key, value, mask, sinks and offsets that are `wanted`."""
    inputs = query, key, value, mask, sinks, offsets
    totals = [
        x.new_zeros(x.shape, dtype=torch.float32) if x is not None and is_wanted else None
        for x, is_wanted in zip(inputs, wanted, strict=True)
    ]
    d_query, d_key, d_value, d_mask, d_sinks, d_offsets = totals
    (batch, heads, queries, _), (kv_heads, keys) = query.shape, key.shape[1:3]
    group, first = heads // max(1, kv_heads), first_position(causal, queries, keys)

    rows_that_fit = TILE_LOGITS // max(1, group * keys)
    query_step = max(1, min(queries, TILE_QUERIES, max(_FEWEST_QUERIES, rows_that_fit)))
    # A head's decoded keys count too: at decode they outweigh its logits.
    head_step = max(1, TILE_LOGITS // max(1, keys * (group * query_step + query.shape[-1])))
    batch_step = max(1, head_step // max(1, kv_heads))

    for b, kv in product(_spans(batch, batch_step), _spans(kv_heads if heads else 0, head_step)):
        h = slice(kv.start * group, kv.stop * group)
        k = ops.kv_read(key[b, kv], key_format, torch.float32)
        v = ops.kv_read(value[b, kv], value_format, torch.float32)
        finite_k = _finite(k)
        for rows in _spans(queries, query_step):
            seen, position = slice(0, keys), None
            if first is not None:
                stop = min(max(first + rows.stop, 0), keys)
                seen = slice(
                    min(max(first + rows.start - window + 1, 0), stop) * (window > 0), stop
                )
                position = first + rows.start - seen.start
            q, g = query[b, h, rows].float(), grad[b, h, rows].float()
            tile_mask = None if mask is None else _part(mask, b, h, rows, seen)

            tile_offsets = None if offsets is None else offsets[b, h, rows]
            capped = scores(q, k[:, :, seen], scale, softcap, tile_offsets)
            hidden = hidden_keys(capped, tile_mask, position, window)
            p = softmax(with_sinks(capped, tile_mask, hidden, None if sinks is None else sinks[h]))
            p, p_sink = p[..., :-1], p[..., -1:]
            d_logits = grouped_product(g, v[:, :, seen].mT).masked_fill_(hidden, 0).mul_(p)
            pull = d_logits.sum(-1, keepdim=True) - grad_logsumexp[b, h, rows, None]
            d_logits.addcmul_(p, pull, value=-1)

            if d_sinks is not None:
                d_sinks[h] -= (p_sink * pull).sum((0, 2, 3))
            if seen.start == seen.stop:
                continue
            if d_mask is not None:
                part = _part(d_mask, b, h, rows, seen)
                part += d_logits.sum_to_size(part.shape)
            if softcap:
                d_logits *= capped.div_(softcap).square_().neg_().add_(1).masked_fill_(hidden, 0)
            if d_offsets is not None:
                d_offsets[b, h, rows] = scale * d_logits.sum(-1)
            if d_query is not None:
                d_query[b, h, rows] = scale * grouped_product(d_logits, finite_k[:, :, seen])
            if d_key is not None:
                _add_over_queries(d_key[b, kv, seen], d_logits, scale * q)
            if d_value is not None:
                _add_over_queries(d_value[b, kv, seen], p, g)
    pairs = zip(totals, inputs, strict=True)
    return [total.to(x.dtype) for total, x in pairs if total is not None and x is not None]


def _fused(arguments: Sequence[Any], output: Tensor, logsumexp: Tensor) -> list[Tensor]:
    """Empty if no kernel fits the heads or the card."""
    grad, grad_logsumexp, query, key, value, mask, sinks, _, format, _, *options, wanted = arguments
    operands = grad, grad_logsumexp, output, logsumexp, query, key, value, mask, format
    if not (results := ops._fused_attention_backward(*operands, *options, wanted[1] or wanted[2])):
        return []
    deltas, *found = results
    found = [x for x, is_wanted in zip(found, wanted, strict=False) if is_wanted]
    if wanted[4]:
        shares = (sinks.float()[:, None] - logsumexp).exp().masked_fill_(logsumexp.isneginf(), 0)
        found.append((shares * deltas).sum((0, 2)).neg_().to(sinks.dtype))
    return found


def _backward(*arguments: Any) -> list[Tensor]:
    arguments, results = arguments[:15], [x for x in arguments[15:] if x is not None]
    with torch.autocast(arguments[0].device.type, enabled=False):
        return (results and _fused(arguments, *results)) or _in_tiles(*arguments)


LIBRARY.impl("_attention_backward", _backward, "CompositeExplicitAutograd")
