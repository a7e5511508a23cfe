"""Has a model's forward put a decode step's layers in a queue.

The forward runs on a twin whose layers are stand-ins. Where no code could see a layer's output,
its stand-in only joins the queue and gives back its input; the call is made when another layer is
next, or none is. So a layer with a hook or an adapter costs only its own calls.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._architectures import architecture_of
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._snapshot import GLOBAL_HOOKS, has_hook, records_layers
from torchqkern.hf.decoder import shortcut
from torchqkern.hf.decoder.forward import FusedForward
from torchqkern.hf.decoder.native import NativeLayer
from torchqkern.hf.decoder.queue import Entry, Queue

# Past this many tokens, calls are lost in the arithmetic, and Ctrl-C should not have to wait.
MOST_TOKENS = 64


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
        self._entry: Entry | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: Tensor, *args: Any, **options: Any) -> Any:
        queue = self._queue
        fused = self._fused = None if args else self._fused or _whole(self._layer, x, options)
        pattern = getattr(options.get("attention_mask"), "pattern", None)
        if not (fused and pattern and (cached := fused.cached_in(options["cache"]))):
            return self._layer(queue.run(x), *args, **options)
        entry = self._entry = self._entry or Entry(fused, cached.rows)
        queue.add(entry, x, options["position_embeddings"], pattern, cached)
        return queue.run(x) if self._is_last else x


class _Twin:
    """A model's stack of layers as it is now, with stand-ins."""

    def __init__(self, model: Any) -> None:
        self._count = count = min(len(model.layers), model.config.num_hidden_layers)
        self._queue = queue = Queue()
        layers = [_StandIn(layer, queue, i + 1 >= count) for i, layer in enumerate(model.layers)]
        self._model = object.__new__(type(model))
        vars(self._model).update(vars(model), layers=layers)
        self._shortcut: shortcut.Shortcut | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the cache that holds this makes its own."""
        return type(None), ()

    def forward(self, options: dict[str, Any]) -> Any:
        kind = type(self._model)
        self._queue.clear()  # of a call that was interrupted
        output = kind.forward(self._model, **options)
        if self._queue.input is not None:
            raise RuntimeError(
                f"{kind.__name__} left out a layer, which optimize_ does not expect; load it with "
                "optimize=False"
            )
        return output

    def step(self, options: dict[str, Any]) -> Any:
        """The same, by a shortcut once a step has shown one."""
        if not shortcut.takes(options):
            return self.forward(options)
        known = self._shortcut
        if known is not None and known.is_right and (output := known(options)) is not None:
            return output
        self._queue.last = None
        output = self.forward(options)
        if known is None and (call := self._queue.last) and len(call.layers) == self._count:
            self._shortcut = shortcut.Shortcut(self._model, call, options, output)
        return output


def takes(model: Any, options: dict[str, Any]) -> bool:
    """Whether the call is a few tokens on the CPU, and records nothing between layers."""
    tokens = options.get("input_ids")
    if not (isinstance(tokens, Tensor) and tokens.is_cpu and tokens.numel() <= MOST_TOKENS):
        return False
    return options["cache"].twin is not None or (
        architecture_of(model) is not None
        and type(model._modules.get("layers")) is nn.ModuleList
        and not (torch.is_grad_enabled() or any(GLOBAL_HOOKS))
        and not records_layers(model.config, options)
    )


def forward(model: Any, cache: QuantCache, options: dict[str, Any]) -> Any:
    """Looking for changes to the layers takes a tenth of a small model's step.

    So that is done once for a cache that `is_private`, and at each step for any other.
    """
    if not cache.is_private:
        return _Twin(model).forward(options)
    cache.twin = cache.twin or _Twin(model)
    return cache.twin.step(options)
