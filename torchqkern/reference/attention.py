"""Attention, and the ops around a KV cache.

A stored row of keys or values is floats in its format's dtype, or uint8 GGML blocks.
"""

import math

import torch
from torch import Tensor

from torchqkern._formats import KV_DTYPES, lookup
from torchqkern.reference import ggml


def kv_read(cache: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return (cache if format in KV_DTYPES else ggml.decode(cache, lookup(format))).to(dtype)


def hadamard(x: Tensor, block: int) -> Tensor:
    """Each run of `block` values times Sylvester's Hadamard matrix, made orthonormal."""
    step = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=x.device) / math.sqrt(2)
    matrix = step.new_ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(step, matrix)
    runs = x.double().unflatten(-1, (x.shape[-1] // block, block))
    return (runs @ matrix).flatten(-2).to(x.dtype)


def first_position(causal: str, queries: int, keys: int) -> int | None:
    """Where the first query stands among the keys; None if order does not matter."""
    return {"none": None, "upper_left": 0, "lower_right": keys - queries}[causal]


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """a (B, Hq, L, X) times b (B, Hkv, X, Y), where a run of Hq / Hkv heads shares a head of b."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // max(1, b.shape[1]) * rows, inner)
    return (stacked @ b).view(batch, heads, rows, b.shape[-1])


def scores(
    query: Tensor, key: Tensor, scale: float, softcap: float, offsets: Tensor | None = None
) -> Tensor:
    """(B, Hq, L, S): the logits before the mask."""
    logits = grouped_product(query * scale, key.mT)
    if offsets is not None:
        logits = logits + scale * offsets[..., None].to(logits.dtype)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def hidden_keys(logits: Tensor, mask: Tensor | None, position: int | None, window: int) -> Tensor:
    """True where a query does not see a key; it broadcasts to `logits`."""
    hidden = logits.new_zeros((), dtype=torch.bool)
    if position is not None:
        queries, keys = (torch.arange(size, device=logits.device) for size in logits.shape[-2:])
        age = (queries + position)[:, None] - keys
        hidden = (age < 0) | (age >= window) if window else age < 0
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
    return hidden


def with_sinks(logits: Tensor, mask: Tensor | None, hidden: Tensor, sinks: Tensor | None) -> Tensor:
    """(B, Hq, L, S + 1): the masked logits, and then the sink's, which is -inf if there is none."""
    if mask is not None and mask.dtype != torch.bool:
        logits = logits + mask
    last = logits.new_full((1,), -math.inf) if sinks is None else sinks.to(logits.dtype)
    last = last[:, None, None].expand(*logits.shape[:-1], 1)
    return torch.cat([logits.masked_fill(hidden, -math.inf), last], -1)


def softmax(logits: Tensor) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    empty = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def weigh_values(logits: Tensor, hidden: Tensor, value: Tensor) -> Tensor:
    """For `with_sinks`'s logits. A value that is not finite gives NaN just where it is seen."""
    weights, faults = softmax(logits)[..., :-1], ~value.isfinite()
    if not faults.any():
        return grouped_product(weights, value)
    seen = grouped_product((~hidden).to(value.dtype).expand_as(weights), faults.to(value.dtype))
    return grouped_product(weights, value.masked_fill(faults, 0)).masked_fill(seen > 0, math.nan)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_format: str,
    value_format: str,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: str,
    window: int,
    logit_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(output in the query's dtype, logsumexp in FP32), computed in float64.

    Pass a float64 query to keep both unrounded.
    """
    key = kv_read(key, key_format, torch.float64)
    value = kv_read(value, value_format, torch.float64)
    logits = scores(query.double(), key, scale, softcap, logit_offsets)
    hidden = hidden_keys(logits, mask, first_position(causal, *logits.shape[-2:]), window)
    logits = with_sinks(logits, mask, hidden, sinks)
    output = weigh_values(logits, hidden, value)
    wide = torch.promote_types(query.dtype, torch.float32)
    return output.to(query.dtype), logits.logsumexp(-1).to(wide)


def paged_attention(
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
    output_rotation: int = 0,
) -> tuple[Tensor, Tensor]:
    """Each sequence's queries, its newest positions, against the blocks in its row of the table."""
    output = kv_read(value_pool[:1, :1, :1], value_format, torch.float64)
    output = output.new_empty((*query.shape[:2], output.shape[-1]))
    logsumexp = query.new_empty(
        query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float)
    )
    for n, length in enumerate(key_lengths.tolist()):
        own = slice(int(query_starts[n]), int(query_starts[n + 1]))
        blocks = block_table[n, : math.ceil(length / key_pool.shape[2])]
        key, value = (
            pool[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for pool in (key_pool, value_pool)
        )
        operands = query[own].double().transpose(0, 1)[None], key, value, key_format, value_format
        mask = None if key_mask is None else key_mask[n, :length]
        offsets = None if logit_offsets is None else logit_offsets[own].T[None]
        results = attention(*operands, mask, sinks, scale, softcap, "lower_right", window, offsets)
        output[own], logsumexp[own] = (result[0].transpose(0, 1) for result in results)
    return hadamard(output, max(output_rotation, 1)).to(query.dtype), logsumexp
