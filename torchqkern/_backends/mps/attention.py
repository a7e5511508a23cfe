"""The kernel of attention and of paged attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchqkern._backends.mps.shader import (
    ELEMENTS,
    Shader,
    byte_strides,
    ceil_div,
    shader,
    type_code,
)
from torchqkern._backends.mps.trust import Kernel, Samples
from torchqkern._backends.schemas import ops
from torchqkern._formats import KV_DTYPES
from torchqkern.reference.attention import (
    first_position,
    hidden_keys,
    kv_read,
    scores,
    weigh_values,
    with_sinks,
)

CAUSAL = ("none", "upper_left", "lower_right")  # as csrc/mps/attention/sequences.h has them
MAX_POSITIONS = 1 << 30
FLOAT_MAX = torch.finfo(torch.float32).max

# Keys are split until there are about this many simdgroups, enough to fill the largest GPUs.
_WANTED_TASKS = 640
_LEAST_KEYS_OF_A_SPLIT, _MOST_SPLITS = 64, 64
_STAGED_BYTES = 16 << 10  # of a threadgroup; a core has room for several such
_WIDEST_SLICE = 256
_PLAIN_LOGITS = 1 << 24  # that the reference path holds at once


class Logits(NamedTuple):
    scale: float
    softcap: float
    causal: str
    window: int


def eights_for(rows: int, key_dim: int, value_dim: int) -> int:
    """Sixteen query rows share the unpacking of a key, if there are as many and their sums fit."""
    return 2 if rows > 8 and value_dim <= 128 and key_dim <= 256 else 1


def _rows_type(format: str, dim: int) -> str:
    return f"{'Float' if format in KV_DTYPES else 'Block'}Rows<{format.upper()}, {dim}>"


def _stored(rows: Tensor, format: str) -> Tensor:
    return rows.to(KV_DTYPES[format]) if format in KV_DTYPES else ops.quantize(rows, format)[0]


def paged_capacity(table: Tensor, pool: Tensor, mask: Tensor | None) -> int:
    """The most positions that a sequence can have."""
    return min(
        table.shape[1] * pool.shape[2], MAX_POSITIONS, *([] if mask is None else mask.shape[3:])
    )


def _plain_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    options: Logits,
    out: Tensor,
    logsumexp: Tensor,
    offsets: Tensor | None = None,
) -> None:
    """The reference's steps on FP32 keys and values, a few queries at a time."""
    batch, heads, queries, _ = query.shape
    position = first_position(options.causal, queries, key.shape[2])
    step = max(1, _PLAIN_LOGITS // max(1, batch * heads * key.shape[2]))
    for first in range(0, queries, step):
        own = slice(first, first + step)
        own_offsets = None if offsets is None else offsets[:, :, own]
        logits = scores(query[:, :, own].float(), key, options.scale, options.softcap, own_offsets)
        own_mask = None if mask is None else mask[:, :, own]
        own_position = None if position is None else position + first
        hidden = hidden_keys(logits, own_mask, own_position, options.window)
        logits = with_sinks(logits, own_mask, hidden, sinks)
        out[:, :, own] = weigh_values(logits, hidden, value)
        logsumexp[:, :, own] = logits.logsumexp(-1)


@dataclass(frozen=True)
class Attend(Kernel):
    """query: (B, Hq, L, D); key, value: (B, Hkv, S, row); mask: (B, Hq, L, S) or None.

    out: (B, Hq, L, Dv) and logsumexp: (B, Hq, L) are contiguous, in some order of their first
    three dimensions, and `offsets` lie as logsumexp does. If paged, B is 1, key and value are
    pools, and the three tensors of indices are given; a mask is then (sequences, Hq, L, positions),
    and the same for all queries.
    """

    dtype: torch.dtype
    key_format: str
    value_format: str
    key_dim: int
    value_dim: int
    eights: int
    paged: bool

    def launch(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        sinks: Tensor | None,
        table: Tensor | None,
        starts: Tensor | None,
        lengths: Tensor | None,
        options: Logits,
        out: Tensor,
        logsumexp: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        (batch, heads, queries, _), (blocks, kv_heads, block_size, _) = query.shape, key.shape
        group, tile_rows = heads // kv_heads, 8 * self.eights
        sequences, keys, table_strides = batch, block_size, (0, 0)
        tiles = busy_tiles = ceil_div(queries * group, tile_rows)
        if table is not None:
            sequences, table_strides = len(table), (table.stride(0), table.stride(1))
            keys = paged_capacity(table, key, mask) if blocks else 0
            tiles, busy_tiles = queries * group // tile_rows + sequences, max(tiles, sequences)

        attend, simdgroups, slices = _plan(self)
        window = min(options.window, MAX_POSITIONS)
        splits = min(
            _WANTED_TASKS // (batch * kv_heads * slices * busy_tiles),
            min(keys, window or keys) // _LEAST_KEYS_OF_A_SPLIT,
            _MOST_SPLITS,
        )
        splits, partials = max(1, splits), None
        if splits > 1:
            partials = logsumexp.new_empty((logsumexp.numel(), splits, 2 + self.value_dim))
        job = [
            *(sequences, group, queries, keys, tiles, splits, CAUSAL.index(options.causal), window),
            *(*byte_strides(query), *byte_strides(key), *byte_strides(value)),
            *(*logsumexp.stride(), type_code(out), type_code(sinks)),
            *(type_code(mask), *((0, 0, 0, 0) if mask is None else mask.stride())),
            *(type_code(table), type_code(starts), type_code(lengths)),
            *(*table_strides, block_size, blocks, int(offsets is not None)),
        ]
        gain = min(max(options.scale / (options.softcap or 1.0), -FLOAT_MAX), FLOAT_MAX)
        attend.launch(
            (ceil_div(tiles * splits, simdgroups), kv_heads * slices, batch),
            *(query, key, value, mask, sinks, table, starts, lengths, out, logsumexp, partials),
            *(offsets, job, [float(gain), float(options.softcap)]),
        )
        if partials is not None:
            merge = shader("attention/merge.metal", 2)
            job = [splits, self.value_dim, heads, logsumexp.stride(1)]
            job += [type_code(sinks), type_code(out)]
            groups = ceil_div(self.value_dim, merge.threads), len(partials), 1
            merge.launch(groups, partials, sinks, out, logsumexp, job)

    def plain(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        sinks: Tensor | None,
        table: Tensor | None,
        starts: Tensor | None,
        lengths: Tensor | None,
        options: Logits,
        out: Tensor,
        logsumexp: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        stored = (key, self.key_format), (value, self.value_format)
        if table is None or starts is None or lengths is None:
            key, value = (kv_read(*rows) for rows in stored)
            _plain_dense(query, key, value, mask, sinks, options, out, logsumexp, offsets)
            return
        out.fill_(torch.nan)
        logsumexp.fill_(torch.nan)
        blocks, _, size, _ = key.shape
        capacity = paged_capacity(table, key, mask) if blocks else 0
        bounds = starts.clamp(0, query.shape[2]).tolist()
        for n, length in enumerate(lengths.tolist()):
            if not 0 < bounds[n + 1] - bounds[n] <= length <= capacity:
                continue
            named = table[n, : ceil_div(length, size)]
            held = named.clamp(0, blocks - 1)
            key, value = (
                kv_read(pool[held], format)
                .masked_fill((held != named)[:, None, None, None], torch.nan)
                .transpose(0, 1)
                .flatten(1, 2)[None, :, :length]
                for pool, format in stored
            )
            by_query = (query, out, logsumexp, *([] if offsets is None else [offsets]))
            own = [t[:, :, bounds[n] : bounds[n + 1]] for t in by_query]
            own_mask = None if mask is None else mask[n, None, :, : own[0].shape[2], :length]
            _plain_dense(own[0], key, value, own_mask, sinks, options, *own[1:])

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        """First with every option and split keys, then with neither."""
        queries = 4 * self.eights + 1
        shape = (9, 1, 16) if self.paged else (1, 1, 130)
        key = _stored(randn(*shape, self.key_dim), self.key_format)
        value = _stored(randn(*shape, self.value_dim), self.value_format)
        query = randn(1, 2, queries, self.key_dim, dtype=self.dtype)
        results = randn(1, 2, queries, self.value_dim, dtype=self.dtype), randn(1, 2, queries)
        shifted = *results, 4 * randn(1, 2, queries)
        scale = self.key_dim**-0.5
        capped, bare = Logits(scale, 2.0, "lower_right", 128), Logits(scale, 0.0, "lower_right", 0)
        if self.paged:
            table = torch.tensor([[4, 8, 0, 6, 2, 7, 1, 5, 3], [5, 3] + [-1] * 7])
            starts, lengths = torch.tensor([0, 1, queries]), torch.tensor([131, 20])
            seen = (randn(2, 1, 1, 131) > -1).expand(2, 2, queries, 131)
            yield query, key, value, seen, randn(2), table, starts, lengths, capped, *shifted
            paging = table[:, :2], starts, torch.tensor([1, 32])
            yield query, key, value, None, None, *paging, bare, *results
            return
        mask = randn(1, 2, queries, 130)
        mask[..., 70] = mask[0, 1, 0] = -torch.inf
        value[:, :, 70] = torch.nan if value.is_floating_point() else 255  # a scale of NaN
        yield query, key, value, mask, randn(2), None, None, None, capped, *shifted
        yield query, key[:, :, :45], value[:, :, :45], *[None] * 5, bare, *results


@cache
def _plan(kernel: Attend) -> tuple[Shader, int, int]:
    """The shader, its simdgroups in a threadgroup, and the slices that it cuts a value into."""
    slices = ceil_div(kernel.value_dim, _WIDEST_SLICE)
    staged = 8 * kernel.eights * ceil_div(kernel.key_dim, 32) * 32 * kernel.dtype.itemsize
    simdgroups = max(1, min(4, _STAGED_BYTES // staged))
    attend = shader(
        "attention/attend.metal",
        simdgroups,
        query=ELEMENTS[kernel.dtype],
        keys=_rows_type(kernel.key_format, kernel.key_dim),
        values=_rows_type(kernel.value_format, kernel.value_dim),
        eights=kernel.eights,
        slice=64 * ceil_div(kernel.value_dim, 64 * slices),
    )
    return attend, simdgroups, slices
