"""PagedKVCache: sequences of any lengths that share one pool of blocks."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from torchqkern._kv.attention import check_extras, check_head_dim, encoded, logit_options
from torchqkern._kv.cache import allocate
from torchqkern._kv.encoding import (
    cache_device,
    check_floats,
    encodings,
    integer,
    warn_of_lost_gradients,
)
from torchqkern._kv.tensor import view
from torchqkern._ops import attention as kernels


class CacheFullError(RuntimeError):
    """A PagedKVCache has too few free blocks for an append, and is unchanged."""


@dataclass
class _Sequence:
    length: int = 0
    blocks: array = field(default_factory=lambda: array("q"))


def _tensor(numbers: array, device: torch.device) -> Tensor:
    """Many times faster than torch.tensor on a list."""
    if not numbers:
        return torch.empty(0, dtype=torch.int64, device=device)
    tensor = torch.frombuffer(numbers, dtype=torch.int64)
    if device.type == "cpu":
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a PagedKVCache keeps its block tables on the host, so a CUDA graph cannot capture it; "
            "capture the ops kv_write_slots and paged_attention, with tables of your own"
        )
    return tensor.pin_memory().to(device, non_blocking=True)  # a plain copy would wait for the GPU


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


class PagedKVCache:
    """Keys and values in blocks of `block_size` positions, from a pool of at most `max_bytes`.

    A sequence is named by any hashable id, and begins with its first append. The tokens of
    several sequences lie one after another along the first dimension: counts[i] for ids[i].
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
        rotate: bool | str = False,
        device: torch.device | str | int = "cpu",
    ) -> None:
        self._encodings = encodings(head_dim, value_dim, key_format, value_format, rotate)
        self._block_size = integer(block_size, "block_size", 1)
        block = integer(kv_heads, "kv_heads", 1), self._block_size
        block_bytes = block[0] * block[1] * sum(e.row_bytes for e in self._encodings)
        count = integer(max_bytes, "max_bytes", block_bytes) // block_bytes
        device = cache_device(device)
        self._pools = [
            allocate(count, *block, e.row_size, dtype=e.row_dtype, device=device)
            for e in self._encodings
        ]
        # A stack: a freed block is the next to be used, so untouched pages stay untouched.
        self._free = array("q", range(count - 1, -1, -1))
        self._sequences: dict[Hashable, _Sequence] = {}
        self._dtype = torch.float32  # that of the last append; the QuantTensors take it

    def __contains__(self, id: Hashable) -> bool:
        return id in self._sequences

    def __repr__(self) -> str:
        keys, values = self._encodings
        return (
            f"PagedKVCache(key_format={keys.format!r}, value_format={values.format!r}, "
            f"{len(self._sequences)} sequences, {self.free_blocks} of {self.total_blocks} blocks "
            f"of {self._block_size} free)"
        )

    @property
    def ids(self) -> list[Hashable]:
        """The sequences, oldest first."""
        return list(self._sequences)

    @property
    def device(self) -> torch.device:
        return self._pools[0].device

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def total_blocks(self) -> int:
        return len(self._pools[0])

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        """The size of the pool."""
        return sum(pool.nbytes for pool in self._pools)

    def length(self, id: Hashable) -> int:
        return self._find(id).length

    def gather(self, id: Hashable) -> tuple[Tensor, Tensor]:
        """A copy of a sequence's keys and values, each (kv_heads, length, head size)."""
        sequence = self._find(id)
        blocks = _tensor(sequence.blocks[:], self.device)
        key, value = (
            view(pool[blocks].transpose(0, 1).flatten(1, 2)[:, : sequence.length], e, self._dtype)
            for pool, e in zip(self._pools, self._encodings, strict=True)
        )
        return key, value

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
        check_floats(key, "key", self._pools[0])
        check_floats(value, "value", self._pools[0])
        keys, values = self._encodings
        heads, size = self._pools[0].shape[1:3]
        tokens = key.shape[0] if key.dim() == 3 else -1
        shapes = (tokens, heads, keys.head_dim), (tokens, heads, values.head_dim)
        if (key.shape, value.shape) != shapes:
            raise ValueError(
                f"key and value must have shapes (tokens, {heads}, {keys.head_dim}) and "
                f"(tokens, {heads}, {values.head_dim}), got {tuple(key.shape)} and "
                f"{tuple(value.shape)}"
            )
        counts = _counts(ids, counts, tokens)
        if key.requires_grad or value.requires_grad:
            warn_of_lost_gradients()
            key, value = key.detach(), value.detach()

        old = [self._sequences.get(id) or _Sequence() for id in ids]
        more = [
            -(-(s.length + n) // size) - len(s.blocks) for s, n in zip(old, counts, strict=True)
        ]
        if sum(more) > len(self._free):
            raise CacheFullError(
                f"the cache is full: these {tokens} tokens need {sum(more)} more blocks, and "
                f"{len(self._free)} of {self.total_blocks} are free; free() or crop() a sequence, "
                "or raise max_bytes"
            )
        new, slots, top = {}, array("q"), len(self._free)
        for id, sequence, count, taken in zip(ids, old, counts, more, strict=True):
            blocks = sequence.blocks
            if taken:
                blocks, top = blocks + self._free[top - taken : top][::-1], top - taken
            new[id] = _Sequence(sequence.length + count, blocks)
            positions = range(sequence.length, sequence.length + count)
            slots.extend(blocks[p // size] * size + p % size for p in positions)
        where = _tensor(slots, key.device)
        kernels.kv_write_slots(self._pools[0], keys.apply(key), where, keys.format)
        kernels.kv_write_slots(self._pools[1], values.apply(value), where, values.format)
        del self._free[top:]
        self._sequences.update(new)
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
        keys, values = self._encodings
        check_floats(query, "query", self._pools[0])
        if query.dim() != 3:
            raise ValueError(
                f"query must have shape (tokens, heads, head_dim), got {tuple(query.shape)}"
            )
        check_head_dim(query, keys)
        check_extras(None, sinks)
        counts = _counts(ids, counts, len(query))
        sequences = [self._find(id) for id in ids]
        width = max((len(sequence.blocks) for sequence in sequences), default=0)
        table, unused = array("q"), array("q", [-1])
        for id, sequence, count in zip(ids, sequences, counts, strict=True):
            if count > sequence.length:
                raise ValueError(
                    f"sequence {id!r} must have at most {sequence.length} queries, got {count}: "
                    "they stand for its newest positions, so append their keys and values first"
                )
            table += sequence.blocks
            table += unused * (width - len(sequence.blocks))
        return encoded(
            kernels.paged_attention,
            query,
            self._pools[0],
            self._pools[1],
            keys,
            values,
            _tensor(table, query.device).view(len(ids), width),
            _tensor(array("q", accumulate(counts, initial=0)), query.device),
            _tensor(array("q", [sequence.length for sequence in sequences]), query.device),
            sinks,
            *logit_options(keys.head_dim, scale, softcap),
            0 if window is None else integer(window, "window", 1),
        )

    def crop(self, id: Hashable, length: int) -> None:
        """Keeps the first `length` positions or, if that is negative, removes the last -length."""
        sequence = self._find(id)
        length = integer(length, "length", -sequence.length, sequence.length)
        sequence.length = length + sequence.length if length < 0 else length
        kept = -(-sequence.length // self._block_size)
        self._free += sequence.blocks[kept:][::-1]
        del sequence.blocks[kept:]

    def free(self, id: Hashable) -> None:
        """Forgets a sequence, and gives its blocks back to the pool."""
        self.crop(id, 0)
        del self._sequences[id]

    def _find(self, id: Hashable) -> _Sequence:
        if id not in self._sequences:
            raise KeyError(f"no sequence has the id {id!r}: it was freed, or never appended to")
        return self._sequences[id]
