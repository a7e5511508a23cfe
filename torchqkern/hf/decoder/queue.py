"""Whole layers of a decode step on the CPU, gathered into one native call."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._kv.contiguous import Contiguous
from torchqkern.hf._mask import Pattern
from torchqkern.hf.decoder.native import NativeLayer, aim
from torchqkern.hf.decoder.parts import WholeLayer

_run_layers = torch.ops._torchqkern.run_layers.default._op


class Entry:
    """A whole layer over its layer of a cache. It holds none of the rows, which may move."""

    def __init__(self, fused: NativeLayer, rows: Contiguous) -> None:
        assert fused.whole is not None
        self.fused, (self.weights, before, after) = fused, fused.whole
        # A step lists the weights, the cosines and sines, and then the cache's own.
        count = len(self.weights)
        self.layer = WholeLayer(before, after, fused.cache_part(rows), count + 1, count + 2)
        self.cache = self.layer.cache  # a view


class Queued(NamedTuple):
    entry: Entry
    angles: tuple[Tensor, Tensor]
    pattern: Pattern
    cached: Any  # its layer of the cache
    kept: int


class Call(NamedTuple):
    input: Tensor
    layers: list[Queued]
    output: Tensor


def _run(x: Tensor, tensors: list[Tensor], table: Tensor) -> Tensor:
    with _AutoDispatchBelowAutograd():
        return _run_layers(x, tensors, table)  # type: ignore[no-any-return]


class Queue:
    """The layers that wait for the native call."""

    def __init__(self) -> None:
        self.last: Call | None = None
        self.clear()

    def clear(self) -> None:
        self.input: Tensor | None = None
        self._table = bytearray()
        self._tensors: list[Tensor] = []
        self._layers: list[Queued] = []

    def add(self, entry: Entry, x: Tensor, angles: Any, pattern: Pattern, cached: Any) -> None:
        """`angles` is the model's position_embeddings."""
        self._check(x)
        angles = entry.fused.angles(angles)
        self.input, rows, tensors = x, cached.rows, [*entry.weights, *angles]
        kept = rows.make_room(x.shape[1], cached.undo_to)
        aim(entry.cache, rows, pattern, tensors)
        entry.layer.tensors = len(tensors)
        self._table += entry.layer
        self._tensors += tensors
        self._layers.append(Queued(entry, angles, pattern, cached, kept))

    def run(self, x: Tensor) -> Tensor:
        """x after the layers that wait."""
        if self.input is None:
            return x
        self._check(x)
        y = _run(x, self._tensors, torch.frombuffer(self._table, dtype=torch.uint8))
        count, dtype = x.shape[1], x.dtype
        for layer in self._layers:
            layer.cached.rows.appended(count, layer.kept, dtype)
        self.last = Call(x, self._layers, y)
        self.clear()
        return y

    def sequel(self) -> "Sequel":
        """Of the layers that wait."""
        return Sequel(self._layers, self._tensors, self._table)

    def _check(self, x: Tensor) -> None:
        if self.input is not None and x is not self.input:
            raise RuntimeError(
                "this model changes its hidden states between layers, which optimize_ does not "
                "expect of its architecture; load it with optimize=False"
            )


class Sequel:
    """The steps after a call of one token with no mask, for as long as its rows stay in place.

    They differ from it in their angles and in where the new row goes, so its table serves again.
    """

    def __init__(self, layers: list[Queued], tensors: list[Tensor], table: bytearray) -> None:
        self._tensors, self._table = list(tensors), torch.tensor(table, dtype=torch.uint8)
        whole = np.frombuffer(self._table.numpy(), np.dtype(WholeLayer))
        self._at = whole["cache"]["at"]
        cosines = (whole["tensors"].cumsum() - whole["tensors"] + whole["cos"] - 1).tolist()
        self._angles = [(q.entry.fused, at) for q, at in zip(layers, cosines, strict=True)]
        self._rows = [(q.cached, q.cached.rows.pool, q.cached.rows.keys) for q in layers]

    def fits(self) -> bool:
        return all(
            (rows := cached.rows).pool is pool
            and rows.keys is keys
            and at + 1 == rows.end < pool.block_size
            for (cached, pool, keys), at in zip(self._rows, self._at.tolist(), strict=True)
        )

    def run(self, x: Tensor, angles: list[Any]) -> Tensor:
        for (fused, at), own in zip(self._angles, angles, strict=False):
            self._tensors[at : at + 2] = fused.angles(own)
        self._at += 1
        y = _run(x, self._tensors, self._table)
        for cached, _, _ in self._rows:
            cached.rows.advance(1, cached.rows.kept_for(cached.undo_to))
        return y
