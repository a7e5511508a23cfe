"""BlockTable: which of a pool's blocks each sequence has, for sequences of any lengths."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torchqkern._kv.pool import Places


class CacheFullError(RuntimeError):
    """A PagedKVCache has too few free blocks for an append, and is unchanged."""


class Entry(NamedTuple):
    """One sequence. It is replaced, and never changed."""

    length: int
    blocks: array


def on_device(numbers: array, device: torch.device) -> Tensor:
    """Many times faster than torch.tensor on a list."""
    if not numbers:
        return torch.empty(0, dtype=torch.int64, device=device)
    tensor = torch.frombuffer(numbers, dtype=torch.int64)
    if device.type == "cuda":  # where a plain copy would wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class BlockTable:
    """`entries` is the truth, and changes in one step, so that Ctrl-C can lose no block."""

    def __init__(self, blocks: int, block_size: int, device: torch.device) -> None:
        self.blocks, self.block_size, self.device = blocks, block_size, device
        self.entries: dict[Hashable, Entry] = {}
        self._free: array | None = None  # while it may disagree with the entries

    @property
    def free(self) -> array:
        """A stack: a freed block is the next to be used, so untouched pages stay untouched."""
        if self._free is None:
            used = {block for entry in self.entries.values() for block in entry.blocks}
            self._free = array("q", (b for b in reversed(range(self.blocks)) if b not in used))
        return self._free

    def __getitem__(self, id: Hashable) -> Entry:
        if id not in self.entries:
            raise KeyError(f"no sequence has the id {id!r}: it was freed, or never appended to")
        return self.entries[id]

    def extended(
        self, ids: Sequence[Hashable], counts: list[int]
    ) -> tuple[dict[Hashable, Entry], Tensor]:
        """The entries after an append, to `commit` once the rows are written, and their slots."""
        size, free = self.block_size, self.free
        old = [self.entries.get(id) or Entry(0, array("q")) for id in ids]
        more = [
            -(-(e.length + n) // size) - len(e.blocks) for e, n in zip(old, counts, strict=True)
        ]
        if sum(more) > len(free):
            raise CacheFullError(
                f"the cache is full: these {sum(counts)} tokens need {sum(more)} more blocks, and "
                f"{len(free)} of {self.blocks} are free; free() or crop() a sequence, "
                "or raise max_bytes"
            )
        new, slots, top = {}, array("q"), len(free)
        for id, (length, blocks), count, taken in zip(ids, old, counts, more, strict=True):
            if taken:
                blocks, top = blocks + free[top - taken : top][::-1], top - taken
            new[id] = Entry(length + count, blocks)
            slots.extend(blocks[p // size] * size + p % size for p in range(length, length + count))
        return new, on_device(slots, self.device)

    def commit(self, new: dict[Hashable, Entry]) -> None:
        before = sum(len(self.entries[id].blocks) for id in new if id in self.entries)
        taken = sum(len(entry.blocks) for entry in new.values()) - before
        free, self._free = self.free, None
        self.entries.update(new)
        del free[len(free) - taken :]
        self._free = free

    def shorten(self, id: Hashable, length: int | None) -> None:
        """With no length, forgets the sequence."""
        blocks, kept = self[id].blocks, -(-(length or 0) // self.block_size)
        free, self._free = self.free, None
        if length is None:
            del self.entries[id]
        else:
            self.entries[id] = Entry(length, blocks[:kept])
        free += blocks[kept:][::-1]
        self._free = free

    def places(self, ids: Sequence[Hashable], counts: list[int]) -> Places:
        """For queries at the newest counts[i] positions of ids[i]."""
        entries = [self[id] for id in ids]
        width = max((len(entry.blocks) for entry in entries), default=0)
        table, unused = array("q"), array("q", [-1])
        for id, (length, blocks), count in zip(ids, entries, counts, strict=True):
            if count > length:
                raise ValueError(
                    f"sequence {id!r} must have at most {length} queries, got {count}: "
                    "they stand for its newest positions, so append their keys and values first"
                )
            table += blocks + unused * (width - len(blocks))
        return Places(
            on_device(table, self.device).view(len(ids), width),
            on_device(array("q", accumulate(counts, initial=0)), self.device),
            on_device(array("q", [entry.length for entry in entries]), self.device),
        )
