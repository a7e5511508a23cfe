"""Pool: the rows of one layer's keys and values. It does not know which sequence has which."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchqkern._kv.attention import Logits, attend_paged
from torchqkern._kv.encoding import Encoding
from torchqkern._kv.memory import allocate
from torchqkern._ops import attention as kernels

_ALIGNMENT = 64


class Places(NamedTuple):
    """Where the keys of a step's sequences lie, on the device; see the op `paged_attention`.

    A table plans them, and the slots of the step's tokens, once for all the pools that it serves.
    """

    block_table: Tensor
    query_starts: Tensor
    key_lengths: Tensor
    key_mask: Tensor | None = None


def _part_bytes(encoding: Encoding, kv_heads: int, block_size: int) -> int:
    size = kv_heads * block_size * encoding.row_bytes
    return size + -size % _ALIGNMENT


def block_bytes(encodings: tuple[Encoding, Encoding], kv_heads: int, block_size: int) -> int:
    """Of a pool in another's memory."""
    return sum(_part_bytes(encoding, kv_heads, block_size) for encoding in encodings)


class Pool:
    """`key_rows` and `value_rows` are (blocks, kv_heads, block_size, row).

    With `memory`, uint8 (blocks, `block_bytes`), they are views of that.
    """

    def __init__(
        self,
        encodings: tuple[Encoding, Encoding],
        blocks: int,
        kv_heads: int,
        block_size: int,
        device: torch.device,
        memory: Tensor | None = None,
    ) -> None:
        self.keys, self.values = encodings
        self.blocks, self.kv_heads, self.block_size = blocks, kv_heads, block_size
        shape = kv_heads, block_size
        if memory is None:
            self.key_rows, self.value_rows = (
                allocate(blocks, *shape, e.row_size, dtype=e.row_dtype, device=device)
                for e in encodings
            )
        else:
            parts = memory.split([_part_bytes(e, *shape) for e in encodings], 1)
            self.key_rows, self.value_rows = (
                part.view(e.row_dtype)[:, : kv_heads * block_size * e.row_size].unflatten(
                    1, (*shape, e.row_size)
                )
                for part, e in zip(parts, encodings, strict=True)
            )

    @property
    def device(self) -> torch.device:
        return self.key_rows.device

    @property
    def nbytes(self) -> int:
        return self.key_rows.nbytes + self.value_rows.nbytes

    def write(self, slots: Tensor, key: Tensor, value: Tensor, balance: Tensor | None) -> None:
        """key, value and balance: (tokens, kv_heads, size)."""
        keys, values = self.keys.with_balance(balance), self.values
        kernels.kv_write_slots(self.key_rows, keys.prepare(key), slots, keys.format)
        kernels.kv_write_slots(self.value_rows, values.prepare(value), slots, values.format)

    def attend(
        self, places: Places, query: Tensor, balance: Tensor | None, logits: Logits, window: int
    ) -> Tensor:
        """query: (tokens, heads, head_dim), with the balance of each token's sequence."""
        stored = self.key_rows, self.value_rows, self.keys.with_balance(balance), self.values
        return attend_paged(query, *stored, *places, logits, window)
