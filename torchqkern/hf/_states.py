"""The recurrent states that a hybrid model keeps in a QuantCache, beside its keys and values.

transformers' layers update them in place, so a graph can hold them. But a step that runs twice
writes the same KV rows twice, and moves a state twice.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer


class States:
    def __init__(self, layers: Iterable[Any]) -> None:
        self.layers = [layer for layer in layers if type(layer) is LinearAttentionLayer]

    def __len__(self) -> int:
        return len(self.layers)

    def _per_sequence(self) -> list[Tensor]:
        tables = [t for layer in self.layers for t in (layer.conv_states, layer.recurrent_states)]
        return [state for table in tables for state in table.values() if state is not None]

    def tensors(self) -> list[Tensor]:
        """All that a step writes to."""
        return self._per_sequence() + [layer.cumulative_length_linear for layer in self.layers]

    def obstacle(self) -> str | None:
        """Why the next step would not be one that a graph can hold."""
        if any(layer.record_past for layer in self.layers):
            return "its cache keeps past recurrent states, to take back drafted tokens"
        if not all(all(layer.has_previous_state.values()) for layer in self.layers):
            return "it leaves a layer of the cache unused"
        return None

    def shuffle(self, order: Tensor) -> None:
        """Reorders the sequences in place."""
        for state in self._per_sequence():
            state.copy_(state.index_select(0, order.to(state.device)))

    def are_past(self, length: int, may_wait: bool) -> bool:
        """Whether some have taken more positions than that. On a GPU, looking waits for it."""
        counts = [layer.cumulative_length_linear for layer in self.layers[:1]]
        return any(int(count) > length for count in counts if may_wait or count.is_cpu)
