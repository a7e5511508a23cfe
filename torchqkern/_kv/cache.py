"""KVCache: the keys and values of a batch of sequences that grow together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchqkern._kv.attention import check_extras, check_head_dim, encoded, logit_options
from torchqkern._kv.encoding import (
    cache_device,
    check_floats,
    encodings,
    integer,
    warn_of_lost_gradients,
)
from torchqkern._kv.tensor import view
from torchqkern._ops import attention as kernels
from torchqkern._weights.tensor import outside_inference_mode


def allocate(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that can be written in any grad mode."""
    if is_compiling():
        return torch.empty(shape, dtype=dtype, device=device)
    with outside_inference_mode():
        return torch.empty(shape, dtype=dtype, device=device)


class KVCache:
    """Holds keys and values in KV formats, and attends to them where they lie.

    With a `window`, it drops the positions that no later query can see. `rotate` applies a
    Hadamard rotation before quantizing: True, "keys" or "values". `capacity` reserves positions.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        key_format: str | int = "q8_0",
        value_format: str | int = "q8_0",
        *,
        value_dim: int | None = None,
        window: int | None = None,
        rotate: bool | str = False,
        capacity: int = 0,
        device: torch.device | str | int = "cpu",
    ) -> None:
        self._encodings = encodings(head_dim, value_dim, key_format, value_format, rotate)
        self._window = None if window is None else integer(window, "window", 1)
        self._reserved = integer(capacity, "capacity", 0)
        shape = integer(batch, "batch", 0), integer(kv_heads, "kv_heads", 1), self._reserved
        device = cache_device(device)
        self._buffers = [
            allocate(*shape, e.row_size, dtype=e.row_dtype, device=device) for e in self._encodings
        ]
        self._dtype = torch.float32  # that of the last append; the QuantTensors take it
        # The buffers are written up to row _end; the _held rows before it are the newest positions.
        # All three move with an append, so torch.compile makes them dynamic in one recompilation.
        self._length = self._end = self._held = 0

    def __len__(self) -> int:
        """The positions so far, with those that a window has dropped."""
        return self._length

    def __repr__(self) -> str:
        batch, kv_heads = self._buffers[0].shape[:2]
        return (
            f"KVCache(batch={batch}, kv_heads={kv_heads}, head_dim={self._encodings[0].head_dim}, "
            f"key_format={self.key_format!r}, value_format={self.value_format!r}, "
            f"window={self._window}, length={self._length})"
        )

    @property
    def key_format(self) -> str:
        return self._encodings[0].format

    @property
    def value_format(self) -> str:
        return self._encodings[1].format

    @property
    def device(self) -> torch.device:
        return self._buffers[0].device

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def start(self) -> int:
        """The position of the first row of `keys` and `values`: 0 unless there is a window."""
        return self._length - self._held

    @property
    def keys(self) -> Tensor:
        """A view (batch, kv_heads, positions held, head_dim), good until the next `crop`."""
        return self._views(self._held)[0]

    @property
    def values(self) -> Tensor:
        return self._views(self._held)[1]

    @property
    def nbytes(self) -> int:
        """The bytes allocated, with the room to grow."""
        return sum(buffer.nbytes for buffer in self._buffers)

    def append(self, key: Tensor, value: Tensor) -> None:
        """Adds key (batch, kv_heads, L, head_dim) and value (batch, kv_heads, L, value_dim)."""
        self._append(key, value, self._length)

    def attend(
        self,
        query: Tensor,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of query (batch, heads, L, head_dim), the L newest positions.

        `attn_mask` hides more, such as padding: it broadcasts to (batch, heads, L, positions held).
        """
        keys, values = self._encodings
        check_floats(query, "query", self._buffers[0])
        if query.dim() != 4:
            raise ValueError(
                f"query must have shape (batch, heads, L, head_dim), got {tuple(query.shape)}"
            )
        check_head_dim(query, keys)
        check_extras(attn_mask, sinks)
        window = self._window if window is None else integer(window, "window", 1, self._window)
        count, held = query.shape[2], self._held
        earlier = max(min((window or 1) - 1, self._length - count), 0)  # that must be held too
        if earlier + count > held:
            most = held if held == self._length else max(held - (window or 1) + 1, 0)
            raise ValueError(
                f"query must have at most {most} positions, got {count}: they stand for "
                "the newest in the cache, so append their keys and values first"
            )
        return encoded(
            kernels.attention,
            query,
            *self._rows(held),
            keys,
            values,
            attn_mask,
            sinks,
            *logit_options(keys.head_dim, scale, softcap),
            "lower_right",
            window or 0,
        )

    def crop(self, length: int) -> None:
        """Keeps the first `length` positions or, if that is negative, removes the last -length."""
        length = integer(length, "length", -self._length, self._length)
        length += self._length if length < 0 else 0
        removed = self._length - length
        if length and self._seen_before(length) > self._held - removed:
            raise ValueError(
                f"length must be 0 or at least {self.start + (self._window or 1) - 1}, got "
                f"{length}: the window has dropped the positions before {self.start}"
            )
        if removed and not is_compiling():
            # Rows will now be written again, which a pending backward pass must notice.
            torch.autograd.graph.increment_version(self._buffers)
        self._length = length
        self._end, self._held = (self._end - removed, self._held - removed) if length else (0, 0)

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Makes sequence i the old sequence indices[i]. The batch may grow or shrink."""
        batch = len(self._buffers[0])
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
            self._move(self._held, self._buffers[0].shape[2], order)

    def _seen_before(self, position: int) -> int:
        """How many earlier positions a query at this one sees."""
        return position if self._window is None else min(position, self._window - 1)

    def _rows(self, count: int) -> tuple[Tensor, Tensor]:
        """The newest stored rows of the keys and of the values."""
        (key, value), first = self._buffers, self._end - count
        return key.narrow(2, first, count), value.narrow(2, first, count)

    def _views(self, count: int) -> tuple[Tensor, Tensor]:
        (key, value), (keys, values) = self._rows(count), self._encodings
        return view(key, keys, self._dtype), view(value, values, self._dtype)

    def _move(self, count: int, capacity: int, order: list[int] | None = None) -> None:
        """Copies the newest rows to new buffers, so that views of the old stay good."""
        buffers = []
        for rows in self._rows(count):
            batch, heads, _, size = rows.shape
            batch = batch if order is None else len(order)
            buffers.append(
                allocate(batch, heads, capacity, size, dtype=rows.dtype, device=rows.device)
            )
            target = buffers[-1].narrow(2, 0, count)
            if order is None:
                target.copy_(rows)
            for new, old in enumerate(order or ()):
                target[new] = rows[old]
        self._buffers, self._end, self._held = buffers, count, count

    def _make_room(self, count: int, undo_to: int) -> int:
        """For `count` more positions. Gives how many of those held must stay."""
        kept = min(self._held, self._length - undo_to + self._seen_before(undo_to))
        # Room for half as many again makes the copies O(1) a position.
        wanted = max(kept + count + kept // 2, self._reserved)
        capacity = self._buffers[0].shape[2]
        if self._end + count > capacity or (self._window is not None and capacity > 2 * wanted):
            self._move(kept, wanted)
        return kept

    def _advance(self, count: int, kept: int, dtype: torch.dtype) -> None:
        """Counts rows that have been written in the room made for them."""
        self._length, self._end, self._held = self._length + count, self._end + count, kept + count
        self._dtype = dtype

    def _append(self, key: Tensor, value: Tensor, undo_to: int) -> None:
        """Keeps what it takes to crop back to the length `undo_to`."""
        check_floats(key, "key", self._buffers[0])
        check_floats(value, "value", self._buffers[0])
        keys, values = self._encodings
        batch, heads, _, _ = self._buffers[0].shape
        count = key.shape[2] if key.dim() == 4 else -1
        shapes = (batch, heads, count, keys.head_dim), (batch, heads, count, values.head_dim)
        if (key.shape, value.shape) != shapes:
            raise ValueError(
                f"key and value must have shapes ({batch}, {heads}, L, {keys.head_dim}) and "
                f"({batch}, {heads}, L, {values.head_dim}), got {tuple(key.shape)} and "
                f"{tuple(value.shape)}"
            )
        if key.requires_grad or value.requires_grad:
            warn_of_lost_gradients()
            key, value = key.detach(), value.detach()
        if count == 0:
            return
        kept = self._make_room(count, undo_to)
        (key_rows, value_rows), end = self._buffers, self._end
        kernels.kv_write(key_rows.narrow(2, end, count), keys.apply(key), keys.format)
        kernels.kv_write(value_rows.narrow(2, end, count), values.apply(value), values.format)
        self._advance(count, kept, key.dtype)

    def _append_and_attend(
        self, kernel: Any, query: Tensor, key: Tensor, value: Tensor, undo_to: int, options: Any
    ) -> Tensor:
        """`_append` without its checks, and attention; `kernel` writes the rows and reads them."""
        (keys, values), count = self._encodings, key.shape[2]
        kept = self._make_room(count, undo_to)
        (key_rows, value_rows), end = self._buffers, self._end
        new = keys.apply(key), values.apply(value), end - self._seen_before(self._length), end
        y = encoded(kernel, query, key_rows, value_rows, keys, values, *new, *options)
        self._advance(count, kept, key.dtype)
        return y
