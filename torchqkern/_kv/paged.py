"""PagedKVCache: sequences of any lengths that share one pool of blocks."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchqkern._kv import balance as balancing
from torchqkern._kv.attention import check_extras, check_head_dim, logit_options
from torchqkern._kv.blocks import BlockTable, CacheFullError, on_device
from torchqkern._kv.checks import cache_device, check_floats, integer, refuse_capture, untracked
from torchqkern._kv.encoding import Rotate, encodings
from torchqkern._kv.pool import Pool
from torchqkern._kv.tensor import view

__all__ = ["CacheFullError", "PagedKVCache"]


def _counts(ids: Sequence[Hashable], counts: Sequence[int] | None, tokens: int) -> list[int]:
    """How many of the tokens belong to each sequence."""
    if not isinstance(ids, list | tuple | range) or any(isinstance(id, Tensor) for id in ids):
        raise TypeError(f"ids must be a list of names such as integers or strings, got {ids!r}")
    if len(set(ids)) != len(ids):
        raise ValueError(f"ids must name each sequence once, got {list(ids)}")
    if counts is None:
        if len(ids) != 1 and len(ids) != tokens:
            raise ValueError(
                f"counts must say how {len(ids)} sequences share {tokens} tokens; without it, "
                "each has one, or a single sequence has all"
            )
        return [tokens] if len(ids) == 1 else [1] * tokens
    if not isinstance(counts, Iterable):
        raise TypeError(f"counts must be a list with a number for each id, got {counts!r}")
    counts = [integer(count, "each of counts", 0) for count in counts]
    if len(counts) != len(ids) or sum(counts) != tokens:
        raise ValueError(f"counts must be {len(ids)} numbers that add up to {tokens}, got {counts}")
    return counts


def _for_each_token(balances: list[Tensor | None], counts: list[int]) -> Tensor | None:
    """From each sequence's (1, kv_heads, size). A sequence with no token may have none."""
    pairs = zip(balances, counts, strict=True)
    parts = [balance.expand(n, -1, -1) for balance, n in pairs if balance is not None]
    return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)


class PagedKVCache:
    """Keys and values in blocks of `block_size` positions, from a pool of at most `max_bytes`.

    A sequence is named by any hashable id, and begins with its first append. The tokens of
    several sequences lie one after another along the first dimension: counts[i] for ids[i].
    Threads may share it, and take turns.
    """

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        key_format: str | int = "q8_0",
        value_format: str | int = "q8_0",
        *,
        max_bytes: int,
        block_size: int = 32,
        value_dim: int | None = None,
        rotate: Rotate = None,
        device: torch.device | str | int = "cpu",
    ) -> None:
        pair = encodings(head_dim, value_dim, key_format, value_format, rotate)
        size, heads = integer(block_size, "block_size", 1), integer(kv_heads, "kv_heads", 1)
        block_bytes = heads * size * sum(encoding.row_bytes for encoding in pair)
        blocks = integer(max_bytes, "max_bytes", block_bytes) // block_bytes
        self._pool = Pool(pair, blocks, heads, size, cache_device(device))
        self._table = BlockTable(blocks, size, self._pool.device)
        self._balances: dict[Hashable, Tensor] = {}
        self._dtype = torch.float32  # that of the last append; the QuantTensors take it
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __contains__(self, id: Hashable) -> bool:
        return id in self._table.entries

    def __repr__(self) -> str:
        keys, values = self._pool.keys, self._pool.values
        return (
            f"PagedKVCache(key_format={keys.format!r}, value_format={values.format!r}, "
            f"{len(self.ids)} sequences, {self.free_blocks} of {self.total_blocks} blocks "
            f"of {self.block_size} free)"
        )

    @property
    def ids(self) -> list[Hashable]:
        """The sequences, oldest first."""
        return list(self._table.entries)

    @property
    def device(self) -> torch.device:
        return self._pool.device

    @property
    def block_size(self) -> int:
        return self._pool.block_size

    @property
    def total_blocks(self) -> int:
        return self._pool.blocks

    @property
    def free_blocks(self) -> int:
        with self._lock:
            return len(self._table.free)

    @property
    def nbytes(self) -> int:
        """The size of the pool."""
        return self._pool.nbytes

    def length(self, id: Hashable) -> int:
        return self._table[id].length

    def gather(self, id: Hashable) -> tuple[Tensor, Tensor]:
        """A copy of a sequence's keys and values, each (kv_heads, length, head size)."""
        refuse_capture("a PagedKVCache")
        pool = self._pool
        with self._lock:
            (length, blocks), balance = self._table[id], self._balances.get(id)
            index = on_device(blocks[:], self.device)
            key, value = (
                rows[index].transpose(0, 1).flatten(1, 2)[:, :length]
                for rows in (pool.key_rows, pool.value_rows)
            )
        keys = pool.keys.with_balance(None if balance is None else balance.transpose(0, 1))
        return view(key, keys, self._dtype), view(value, pool.values, self._dtype)

    def append(
        self,
        ids: Sequence[Hashable],
        key: Tensor,
        value: Tensor,
        counts: Sequence[int] | None = None,
    ) -> None:
        """Adds key (tokens, kv_heads, head_dim) and value (tokens, kv_heads, value_dim).

        If it raises, as with CacheFullError, no sequence has changed.
        """
        refuse_capture("a PagedKVCache")
        pool = self._pool
        check_floats(key, "key", pool.key_rows)
        check_floats(value, "value", pool.key_rows)
        tokens, heads = key.shape[0] if key.dim() == 3 else -1, pool.kv_heads
        key_dim, value_dim = pool.keys.head_dim, pool.values.head_dim
        if (key.shape, value.shape) != ((tokens, heads, key_dim), (tokens, heads, value_dim)):
            raise ValueError(
                f"key and value must have shapes (tokens, {heads}, {key_dim}) and "
                f"(tokens, {heads}, {value_dim}), got {tuple(key.shape)} and {tuple(value.shape)}"
            )
        counts = _counts(ids, counts, tokens)
        key, value = untracked(key, value)
        with self._lock:
            entries, slots = self._table.extended(ids, counts)
            first = 0
            for id, count in zip(ids, counts, strict=True):
                if pool.keys.rotation and 0 < count == entries[id].length:
                    own = key[first : first + count].transpose(0, 1)
                    self._balances[id] = balancing.measure(own).transpose(0, 1)
                first += count
            pool.write(slots, key, value, self._balance_of(ids, counts))
            self._table.commit(entries)
            self._dtype = key.dtype

    def attend(
        self,
        ids: Sequence[Hashable],
        query: Tensor,
        counts: Sequence[int] | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of query (tokens, heads, head_dim), each sequence's newest positions."""
        refuse_capture("a PagedKVCache")
        pool = self._pool
        check_floats(query, "query", pool.key_rows)
        if query.dim() != 3:
            raise ValueError(
                f"query must have shape (tokens, heads, head_dim), got {tuple(query.shape)}"
            )
        check_head_dim(query, pool.keys)
        check_extras(None, sinks)
        counts = _counts(ids, counts, len(query))
        logits = logit_options(pool.keys.head_dim, scale, softcap, sinks)
        window = 0 if window is None else integer(window, "window", 1)
        with self._lock:  # or the blocks could pass to another sequence while they are read
            places = self._table.places(ids, counts)
            return pool.attend(places, query, self._balance_of(ids, counts), logits, window)

    def crop(self, id: Hashable, length: int) -> None:
        """Keeps the first `length` positions or, if that is negative, removes the last -length."""
        with self._lock:
            held = self.length(id)
            length = integer(length, "length", -held, held)
            self._table.shorten(id, length + held if length < 0 else length)

    def free(self, id: Hashable) -> None:
        """Forgets a sequence, and gives its blocks back to the pool."""
        with self._lock:
            self._table.shorten(id, None)
            self._balances.pop(id, None)

    def _balance_of(self, ids: Sequence[Hashable], counts: list[int]) -> Tensor | None:
        return _for_each_token([self._balances.get(id) for id in ids], counts)
