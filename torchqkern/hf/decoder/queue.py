"""A decode step's layers on the CPU, gathered into one native call.

The model's own forward still runs, and calls each layer. Where no code could see its output, a
layer only joins the queue and gives back its input; the last of such a run has the call made. So
no architecture is repeated here, and a layer with a hook or an adapter costs only its own calls.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _AutoDispatchBelowAutograd

from torchqkern.hf._mask import Pattern
from torchqkern.hf._snapshot import IDLE_HOOK
from torchqkern.hf.decoder.parts import LayerStep, Parts

# Past this many tokens, calls are lost in the arithmetic, and Ctrl-C should not have to wait.
MOST_TOKENS = 64

_run_layers = torch.ops._torchqkern.run_layers.default._op


def _is_unseen(layer: nn.Module, forward: type) -> bool:
    """Whether calling it runs nothing but a `forward`."""
    state = vars(layer)
    hooks = *state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values()
    return (
        type(state.get("forward")) is forward
        and state.get("_compiled_call_impl") is None
        and all(getattr(hook, "__name__", "") == IDLE_HOOK for hook in hooks)
    )


class Queue:
    """For one call of a model, whose `layers` run in order. A `forward` of theirs uses it."""

    def __init__(self, layers: list[nn.Module], forward: type) -> None:
        unseen = [(layer, _is_unseen(layer, forward)) for layer in layers]
        self._may_wait = {id(layer) for (layer, one), (_, two) in pairwise(unseen) if one and two}
        self._clear()

    def _clear(self) -> None:
        self.input: Tensor | None = None
        self._parts, self._table = Parts(), bytearray()
        self._weights: list[Tensor] = []
        self._appended: list[tuple[Any, int]] = []

    def add(
        self, layer: nn.Module, fused: Any, x: Tensor, angles: Any, pattern: Pattern, cached: Any
    ) -> Tensor:
        """`cached` is its layer of the cache. Gives what the layer is to return."""
        self._check(x)
        self.input, parts, (weights, table) = x, self._parts, fused.whole
        cache, kept = fused.cache_part(parts, cached, x.shape[1], pattern)
        cos, sin = fused.angles(angles)
        self._table += table
        self._table += LayerStep(parts.shared(cos), parts.shared(sin), cache)
        self._weights += weights
        self._appended.append((cached.rows, kept))
        return x if id(layer) in self._may_wait else self.run(x)

    def run(self, x: Tensor) -> Tensor:
        """x after the layers that wait."""
        if self.input is None:
            return x
        self._check(x)
        table = torch.frombuffer(self._table, dtype=torch.uint8)
        with _AutoDispatchBelowAutograd():
            y: Tensor = _run_layers(x, self._weights, self._parts.tensors, table)
        count, dtype = x.shape[1], x.dtype
        for rows, kept in self._appended:
            rows.dtype = dtype
            rows.advance(count, kept)
        self._clear()
        return y

    def _check(self, x: Tensor) -> None:
        if self.input is not None and x is not self.input:
            raise RuntimeError(
                "this model changes its hidden states between layers, which optimize_ does not "
                "expect of its architecture; load it with optimize=False"
            )
