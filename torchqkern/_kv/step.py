"""DecodeStep: one new position for each sequence, planned into buffers that a graph can hold.

Planning is two small kernels before the graph, and each layer only runs. A window's rows form a
ring in their block, which the table names over and over:

    positions    0 1 2 3 | 4 5 6 7 | 8 9 ...
    block_table     b    |    b    |    b

so attention finds each position where it lies, and its window stops short of the overwritten ones.
The idea of a plan that all layers run is FlashInfer's.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchqkern._kv.attention import Logits
from torchqkern._kv.contiguous import Contiguous
from torchqkern._kv.pool import Places

# Growing means recording again, so a block at least doubles, and starts no smaller than this.
MIN_CAPACITY = 256
_RING_STEPS = 1 << 16  # that one table and mask reach


def _make_room(layer: Contiguous, undo_to: int, until: int) -> None:
    kept, capacity = layer.kept_for(undo_to), layer.pool.block_size
    wanted = max(2 * kept, MIN_CAPACITY)
    if until > layer.length:
        wanted = min(wanted, kept + until - layer.length)
    if layer.window is not None:
        wanted = min(wanted, max(kept, layer.window) * 3 // 2 + 1)
    wanted = max(wanted, layer.reserved)
    if kept >= capacity or (layer.window is not None and capacity > 2 * wanted):
        layer.move(kept, wanted)


def balance_of(layer: Any) -> Tensor | None:
    """For each token of a step."""
    return None if layer.keys.balance is None else layer.keys.balance[:, :, 0]


class Step:
    """Where a step's tokens go, and what they attend to, in each layer's pool."""

    slots: Tensor
    places: Places

    def run(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, logits: Logits, window: int
    ) -> Tensor:
        """Writes key and value, and attends. All are (tokens, heads, 1, size), as the result is."""
        balance = balance_of(layer)
        layer.pool.write(self.slots, key[:, :, 0], value[:, :, 0], balance)
        return layer.pool.attend(self.places, query[:, :, 0], balance, logits, window)[:, :, None]


class DecodeStep(Step):
    """For layers that have had the same steps, with one window and device, while it `fits`.

    `undo_to` is the shortest length that a crop must still be able to go back to, and `until` the
    length at which the sequences will end, or 0.
    """

    def __init__(self, layers: list[Contiguous], is_padded: bool, undo_to: int, until: int) -> None:
        for layer in layers:
            _make_room(layer, undo_to, until)
        self.layers, first = layers, layers[0]
        batch, capacity, device = first.pool.blocks, first.pool.block_size, first.pool.device
        self._memory = [(layer.pool, layer.keys) for layer in layers]
        self._dropped = first.length - first.end  # the position of the first row ever in the block
        self._reach = capacity if first.window is None else first.end + _RING_STEPS

        sequences = torch.arange(batch + 1, device=device)
        self._first_slots = sequences[:-1] * capacity
        self.slots = torch.empty_like(self._first_slots)
        self._key_length = torch.empty(1, dtype=torch.int64, device=device)
        mask = (
            torch.empty(batch, self._reach, dtype=torch.bool, device=device) if is_padded else None
        )
        table = sequences[:-1, None].expand(batch, -(-self._reach // capacity))
        self.places = Places(table, sequences, self._key_length.expand(batch), mask)

    def fits(self, undo_to: int) -> bool:
        """Whether the next position has room, in the memory that was planned for."""
        first = self.layers[0]
        return (
            first.kept_for(undo_to) < first.pool.block_size
            and first.end < self._reach
            and first.length - first.end == self._dropped
            and all(
                layer.pool is pool and layer.keys is keys and layer.end == first.end
                for layer, (pool, keys) in zip(self.layers, self._memory, strict=True)
            )
        )

    def plan(self, visible: Tensor | None) -> None:
        """`visible` is (batch, positions) with the new one, and false for padding."""
        first, mask = self.layers[0], self.places.key_mask
        if mask is not None and visible is not None:
            mask[:, : first.end + 1] = visible[:, self._dropped : first.length + 1]
        torch.add(self._first_slots, first.end % first.pool.block_size, out=self.slots)
        self._key_length.fill_(first.end + 1)

    def advance(self, undo_to: int) -> None:
        """After all layers have run."""
        kept = self.layers[0].kept_for(undo_to)
        for layer in self.layers:
            layer.advance(1, kept)


def decode_steps(
    layers: Iterable[Contiguous], is_padded: bool, undo_to: int, until: int
) -> list[DecodeStep]:
    """One for each kind of layer: as a rule, for those that slide and for those that do not."""
    kinds: dict[object, list[Contiguous]] = {}
    for layer in layers:
        room = layer.window, layer.reserved, layer.pool.block_size, layer.pool.device
        kind = layer.length, layer.end, layer.held, *room
        kinds.setdefault(kind, []).append(layer)
    return [DecodeStep(alike, is_padded, undo_to, until) for alike in kinds.values()]
