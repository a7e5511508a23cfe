"""Sequences that grow together, each in one long block of a pool."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchqkern._kv import balance as balancing
from torchqkern._kv.checks import check_floats, integer, refuse_capture, untracked
from torchqkern._kv.encoding import Encoding
from torchqkern._kv.memory import lasting
from torchqkern._kv.pool import Pool
from torchqkern._kv.tensor import view
from torchqkern._ops import attention as kernels


class Contiguous:
    """One layer's pool, with block i for sequence i, and how much of it is filled.

    A step that runs from Python has its positions as slices of the block, which cost nothing to
    plan and give attention its masks and gradients. A recorded one has them from step.py.
    """

    def __init__(
        self,
        encodings: tuple[Encoding, Encoding],
        batch: int,
        kv_heads: int,
        window: int | None,
        reserved: int,
        device: torch.device,
    ) -> None:
        self.pool = Pool(encodings, batch, kv_heads, reserved, device)
        self.keys, self.values = encodings  # the keys' gains a balance at the first append
        self.window, self.reserved = window, reserved
        self.dtype = torch.float32  # that of the last append; the QuantTensors take it
        # All three move with an append, so torch.compile makes them dynamic in one recompilation.
        self.length = 0  # the positions so far
        self.end = 0  # the rows written; only recorded steps wrap around, and pass the block's end
        self.held = 0  # the rows before `end` that are the newest positions

    def seen_before(self, position: int) -> int:
        """How many earlier positions a query at this one sees."""
        return position if self.window is None else min(position, self.window - 1)

    def kept_for(self, undo_to: int) -> int:
        """How many of those held must stay, to go on from now or from the length `undo_to`."""
        return min(self.held, self.length - undo_to + self.seen_before(undo_to))

    def rows(self, count: int) -> tuple[Tensor, Tensor]:
        """The newest stored rows of the keys and of the values."""
        pool, first = self.pool, self.end - count
        if self.end > pool.block_size:
            ring = torch.arange(first, self.end, device=pool.device) % pool.block_size
            return pool.key_rows.index_select(2, ring), pool.value_rows.index_select(2, ring)
        return pool.key_rows.narrow(2, first, count), pool.value_rows.narrow(2, first, count)

    def views(self, count: int) -> tuple[Tensor, Tensor]:
        key, value = self.rows(count)
        return view(key, self.keys, self.dtype), view(value, self.values, self.dtype)

    def move(self, count: int, capacity: int, order: list[int] | None = None) -> None:
        """Copies the newest rows to a new pool, so that views of the old stay good."""
        old, keys = self.pool, self.keys
        batch = old.blocks if order is None else len(order)
        pool = Pool((old.keys, old.values), batch, old.kv_heads, capacity, old.device)
        for rows, target in zip(self.rows(count), (pool.key_rows, pool.value_rows), strict=True):
            target = target.narrow(2, 0, count)
            if order is None:
                target.copy_(rows)
            for new, source in enumerate(order or ()):
                target[new] = rows[source]
        if order is not None and keys.balance is not None:
            keys = keys.with_balance(lasting(keys.balance[order]))
        self.pool, self.keys, self.end, self.held = pool, keys, count, count

    def make_room(self, count: int, undo_to: int) -> int:
        """For `count` more positions in a row. Gives how many of those held must stay."""
        refuse_capture("this cache")
        kept, capacity = self.kept_for(undo_to), self.pool.block_size
        # Room for half as many again makes the copies O(1) a position.
        wanted = max(kept + count + kept // 2, self.reserved)
        if self.end + count > capacity or (self.window is not None and capacity > 2 * wanted):
            self.move(kept, wanted)
        return kept

    def advance(self, count: int, kept: int) -> None:
        """Counts rows that have been written in the room made for them."""
        self.length, self.end, self.held = self.length + count, self.end + count, kept + count

    def appended(self, count: int, kept: int, dtype: torch.dtype) -> None:
        """The same, for rows that were given in this dtype."""
        self.dtype = dtype
        self.advance(count, kept)

    def check(self, key: Tensor, value: Tensor) -> int:
        """Gives the number of positions."""
        pool = self.pool
        check_floats(key, "key", pool.key_rows)
        check_floats(value, "value", pool.key_rows)
        batch, heads, count = pool.blocks, pool.kv_heads, key.shape[2] if key.dim() == 4 else -1
        dims = self.keys.head_dim, self.values.head_dim
        if key.shape != (batch, heads, count, dims[0]) or value.shape != (*key.shape[:3], dims[1]):
            raise ValueError(
                f"key and value must have shapes ({batch}, {heads}, L, {dims[0]}) and "
                f"({batch}, {heads}, L, {dims[1]}), got {tuple(key.shape)} and {tuple(value.shape)}"
            )
        return count

    def append(self, key: Tensor, value: Tensor, undo_to: int) -> None:
        """Keeps what it takes to crop back to the length `undo_to`."""
        count = self.check(key, value)
        key, value = untracked(key, value)
        if count == 0:
            return
        kept = self.make_room(count, undo_to)
        if self.length == 0 and self.keys.rotation:
            self.keys = self.keys.with_balance(balancing.measure(key))
        pool, keys, values, end = self.pool, self.keys, self.values, self.end
        kernels.kv_write(pool.key_rows.narrow(2, end, count), keys.prepare(key), keys.format)
        kernels.kv_write(
            pool.value_rows.narrow(2, end, count), values.prepare(value), values.format
        )
        self.appended(count, kept, key.dtype)

    def crop(self, length: int) -> None:
        """Keeps the first `length` positions or, if that is negative, removes the last -length."""
        length = integer(length, "length", -self.length, self.length)
        length += self.length if length < 0 else 0
        removed, start = self.length - length, self.length - self.held
        if length and self.seen_before(length) > self.held - removed:
            raise ValueError(
                f"length must be 0 or at least {start + (self.window or 1) - 1}, got "
                f"{length}: the window has dropped the positions before {start}"
            )
        if removed and not is_compiling():
            # Rows will now be written again, which a pending backward pass must notice.
            torch.autograd.graph.increment_version([self.pool.key_rows, self.pool.value_rows])
        end, held = (self.end - removed, self.held - removed) if length else (0, 0)
        self.length, self.end, self.held = length, end, held

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Makes sequence i the old sequence indices[i]. The batch may grow or shrink."""
        batch = self.pool.blocks
        index = torch.as_tensor(indices, device="cpu")
        if index.dim() != 1 or (index.numel() and index.dtype not in (torch.int32, torch.int64)):
            raise TypeError(
                f"indices must be a list or a 1-D tensor of integers, got {index.dtype} of shape "
                f"{tuple(index.shape)}"
            )
        order = index.tolist()
        for i in order:
            if not 0 <= i < batch:
                raise IndexError(f"indices must be from 0 to {batch - 1}, got {i}")
        if order != list(range(batch)):
            self.move(self.held, self.pool.block_size, order)

    def shuffle(self, indices: Tensor) -> None:
        """`reorder` in place, where a graph finds the rows, and with no wait for the device."""
        pool = self.pool
        written, indices = min(self.end, pool.block_size), indices.to(pool.device)
        stored = [rows.narrow(2, 0, written) for rows in (pool.key_rows, pool.value_rows)]
        for x in stored if self.keys.balance is None else [*stored, self.keys.balance]:
            x.copy_(x.index_select(0, indices))
