"""A decode step's layers on the CPU, gathered into one native call.

The model's own forward still runs, on a twin whose layers are stand-ins. Where no code could see a
layer's output, its stand-in only joins the queue and gives back its input; the call is made when
another layer is next, or none is. So no architecture is repeated here, and a layer with a hook or
an adapter costs only its own calls.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._architectures import architecture_of
from torchqkern._kv.contiguous import Contiguous
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._mask import Pattern
from torchqkern.hf._snapshot import GLOBAL_HOOKS, has_hook, records_layers
from torchqkern.hf.decoder.forward import FusedForward
from torchqkern.hf.decoder.native import NativeLayer, aim
from torchqkern.hf.decoder.parts import WholeLayer

# Past this many tokens, calls are lost in the arithmetic, and Ctrl-C should not have to wait.
MOST_TOKENS = 64

_run_layers = torch.ops._torchqkern.run_layers.default._op


class _Entry:
    """A whole layer over its layer of a cache. It holds none of the rows, which may move."""

    def __init__(self, fused: NativeLayer, rows: Contiguous) -> None:
        assert fused.whole is not None
        self.weights, before, after = fused.whole
        # A step lists the weights, the cosines and sines, and then the cache's own.
        count = len(self.weights)
        self.layer = WholeLayer(before, after, fused.cache_part(rows), count + 1, count + 2)
        self.cache = self.layer.cache  # a view


class Queue:
    """The layers that wait for the native call."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.input: Tensor | None = None
        self._table = bytearray()
        self._tensors: list[Tensor] = []
        self._appended: list[tuple[Contiguous, int]] = []

    def add(self, entry: _Entry, x: Tensor, angles: Any, pattern: Pattern, cached: Any) -> None:
        """`cached` is its layer of the cache."""
        self._check(x)
        self.input, rows, tensors = x, cached.rows, [*entry.weights, *angles]
        kept = rows.make_room(x.shape[1], cached.undo_to)
        aim(entry.cache, rows, pattern, tensors)
        entry.layer.tensors = len(tensors)
        self._table += entry.layer
        self._tensors += tensors
        self._appended.append((rows, kept))

    def run(self, x: Tensor) -> Tensor:
        """x after the layers that wait."""
        if self.input is None:
            return x
        self._check(x)
        table = torch.frombuffer(self._table, dtype=torch.uint8)
        with _AutoDispatchBelowAutograd():
            y: Tensor = _run_layers(x, self._tensors, table)
        count, dtype = x.shape[1], x.dtype
        for rows, kept in self._appended:
            rows.appended(count, kept, dtype)
        self.clear()
        return y

    def _check(self, x: Tensor) -> None:
        if self.input is not None and x is not self.input:
            raise RuntimeError(
                "this model changes its hidden states between layers, which optimize_ does not "
                "expect of its architecture; load it with optimize=False"
            )


def _whole(layer: nn.Module, x: Tensor, options: dict[str, Any]) -> NativeLayer | None:
    """The fused layer, if calling the module would run nothing that the native call does not."""
    state = vars(layer)
    forward = state.get("forward")
    if type(forward) is not FusedForward or state.get("_compiled_call_impl") or has_hook(layer):
        return None
    # One that was not whole is left to its own call, which looks at it again.
    if getattr(forward.fused, "whole", None) is None:
        return None
    fused = forward.fused_for(layer, x, options)
    return fused if type(fused) is NativeLayer and fused.whole is not None else None


class _StandIn:
    """For one layer. Once it has found that whole, it does not look at it again."""

    def __init__(self, layer: nn.Module, queue: Queue, is_last: bool) -> None:
        self._layer, self._queue, self._is_last = layer, queue, is_last
        self._fused: NativeLayer | None = None
        self._entry: _Entry | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: Tensor, *args: Any, **options: Any) -> Any:
        queue = self._queue
        fused = self._fused = None if args else self._fused or _whole(self._layer, x, options)
        pattern = getattr(options.get("attention_mask"), "pattern", None)
        if not (fused and pattern and (cached := fused.cached_in(options["cache"]))):
            return self._layer(queue.run(x), *args, **options)
        entry = self._entry = self._entry or _Entry(fused, cached.rows)
        queue.add(entry, x, fused.angles(options["position_embeddings"]), pattern, cached)
        return queue.run(x) if self._is_last else x


class _Twin:
    """A model's stack of layers as it is now, with stand-ins."""

    def __init__(self, model: Any) -> None:
        last = min(len(model.layers), model.config.num_hidden_layers) - 1
        self._queue = queue = Queue()
        stand_ins = [_StandIn(layer, queue, i >= last) for i, layer in enumerate(model.layers)]
        self._model = object.__new__(type(model))
        vars(self._model).update(vars(model), layers=stand_ins)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the cache that holds this makes its own."""
        return type(None), ()

    def __call__(self, options: dict[str, Any]) -> Any:
        kind = type(self._model)
        self._queue.clear()  # of a call that was interrupted
        output = kind.forward(self._model, **options)
        if self._queue.input is not None:
            raise RuntimeError(
                f"{kind.__name__} left out a layer, which optimize_ does not expect; load it with "
                "optimize=False"
            )
        return output


def takes(model: Any, options: dict[str, Any]) -> bool:
    """Whether the call is a few tokens on the CPU, and records nothing between layers."""
    tokens = options.get("input_ids")
    return (
        isinstance(tokens, Tensor)
        and tokens.is_cpu
        and tokens.numel() <= MOST_TOKENS
        and architecture_of(model) is not None
        and type(model._modules.get("layers")) is nn.ModuleList
        and not (torch.is_grad_enabled() or any(GLOBAL_HOOKS))
        and not records_layers(model.config, options)
    )


def forward(model: Any, cache: QuantCache, options: dict[str, Any]) -> Any:
    """Looking for changes to the layers takes a tenth of a small model's step.

    So that is done once for a cache that `is_private`, and at each step for any other.
    """
    twin = cache.twin or _Twin(model)
    if cache.is_private:
        cache.twin = twin
    return twin(options)
