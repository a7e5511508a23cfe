"""KVCache: the keys and values of a batch of sequences that grow together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchqkern._kv.attention import attend_dense, check_extras, check_head_dim, logit_options
from torchqkern._kv.checks import cache_device, check_floats, integer, refuse_capture
from torchqkern._kv.contiguous import Contiguous
from torchqkern._kv.encoding import Rotate, encodings


class KVCache:
    """Holds keys and values in KV formats, and attends to them where they lie.

    With a `window`, it drops the positions that no later query can see. `rotate` says which are
    guarded against outliers before quantizing: "keys", "values", both, or by default all that are
    quantized. `capacity` reserves positions.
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
        rotate: Rotate = None,
        capacity: int = 0,
        device: torch.device | str | int = "cpu",
    ) -> None:
        self._rows = Contiguous(
            encodings(head_dim, value_dim, key_format, value_format, rotate),
            integer(batch, "batch", 0),
            integer(kv_heads, "kv_heads", 1),
            None if window is None else integer(window, "window", 1),
            integer(capacity, "capacity", 0),
            cache_device(device),
        )

    def __len__(self) -> int:
        """The positions so far, with those that a window has dropped."""
        return self._rows.length

    def __repr__(self) -> str:
        pool = self._rows.pool
        return (
            f"KVCache(batch={pool.blocks}, kv_heads={pool.kv_heads}, "
            f"head_dim={pool.keys.head_dim}, key_format={self.key_format!r}, "
            f"value_format={self.value_format!r}, window={self.window}, length={len(self)})"
        )

    @property
    def key_format(self) -> str:
        return self._rows.keys.format

    @property
    def value_format(self) -> str:
        return self._rows.values.format

    @property
    def device(self) -> torch.device:
        return self._rows.pool.device

    @property
    def window(self) -> int | None:
        return self._rows.window

    @property
    def start(self) -> int:
        """The position of the first row of `keys` and `values`: 0 unless there is a window."""
        return self._rows.length - self._rows.held

    @property
    def keys(self) -> Tensor:
        """A view (batch, kv_heads, positions held, head_dim), good until the next `crop`."""
        return self._rows.views(self._rows.held)[0]

    @property
    def values(self) -> Tensor:
        return self._rows.views(self._rows.held)[1]

    @property
    def nbytes(self) -> int:
        """The bytes allocated for rows, with the room to grow."""
        return self._rows.pool.nbytes

    def append(self, key: Tensor, value: Tensor) -> None:
        """Adds key (batch, kv_heads, L, head_dim) and value (batch, kv_heads, L, value_dim)."""
        self._rows.append(key, value, self._rows.length)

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
        refuse_capture("a KVCache")
        rows = self._rows
        check_floats(query, "query", rows.pool.key_rows)
        if query.dim() != 4:
            raise ValueError(
                f"query must have shape (batch, heads, L, head_dim), got {tuple(query.shape)}"
            )
        check_head_dim(query, rows.keys)
        check_extras(attn_mask, sinks)
        window = rows.window if window is None else integer(window, "window", 1, rows.window)
        count, held = query.shape[2], rows.held
        earlier = max(min((window or 1) - 1, rows.length - count), 0)  # that must be held too
        if earlier + count > held:
            most = held if held == rows.length else max(held - (window or 1) + 1, 0)
            raise ValueError(
                f"query must have at most {most} positions, got {count}: they stand for "
                "the newest in the cache, so append their keys and values first"
            )
        logits = logit_options(rows.keys.head_dim, scale, softcap, sinks)
        stored = *rows.rows(held), rows.keys, rows.values
        return attend_dense(query, *stored, attn_mask, logits, "lower_right", window or 0)

    def crop(self, length: int) -> None:
        """Keeps the first `length` positions or, if that is negative, removes the last -length."""
        self._rows.crop(length)

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Makes sequence i the old sequence indices[i]. The batch may grow or shrink."""
        self._rows.reorder(indices)
