"""What a recorded step has assumed of its model, and whether that model can be recorded at all."""

from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern.hf._long_rope import rope_types
from torchqkern.nn import QuantExperts
from torchqkern.nn._hf_experts import has_interface
from torchqkern.nn._override import Override

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
IDLE_HOOK = (
    "output_capturing_hook"  # transformers leaves these on a model that it has once recorded
)
# Their modules do nothing in Python that the next call would do otherwise.
_KNOWN = (
    "torch.nn.",
    "transformers.",
    "torchqkern.nn.",
    "peft.tuners.lora.",
    "peft.tuners._buffer",
)
_NOT_RUN = tuple(key for key in vars(nn.Module()) if "hook" in key and "forward" not in key)
_RECORDINGS = ("output_attentions", "output_hidden_states", "output_router_logits")


def records_layers(config: Any, options: dict[str, Any]) -> bool:
    """Whether a call with these arguments may collect what the layers compute."""
    return any(options.get(name) or getattr(config, name, False) for name in _RECORDINGS)


def has_hook(module: nn.Module) -> bool:
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__name__", "") != IDLE_HOOK for hook in hooks)


def _own_obstacle(module: nn.Module, is_root: bool) -> str | None:
    if not is_root and has_hook(module):
        return "has a hook"
    if not isinstance(vars(module).get("forward"), Override | None):
        return "has a forward of its own"
    if not type(module).__module__.startswith(_KNOWN):
        return f"is a {type(module).__name__}"
    if has_interface(module) and not isinstance(module, QuantExperts):
        return "holds experts in floating point"
    is_random = is_root or (isinstance(module, nn.Dropout) and module.p > 0)
    return "is in training mode" if is_random and module.training else None


def obstacle(model: Any) -> str | None:
    """Why a replay, which runs no Python, would not be this model's step."""
    if any(GLOBAL_HOOKS):
        return "all modules have a global hook"
    if "dynamic" in rope_types(model.config):
        return "its dynamic RoPE reads the position on the host"
    if len({parameter.device for parameter in model.parameters() if not parameter.is_cpu}) > 1:
        return "it lies on several devices"
    for name, module in model.named_modules():
        if reason := _own_obstacle(module, module is model):
            return f"{name or 'it'} {reason}"
    return None


class Snapshot:
    """Every attribute, weight, hook and adapter setting of a model.

    It keeps all their memory alive, so a graph may be launched first and checked while it runs.
    """

    def __init__(self, model: Any) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        self._plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter)]
        self._memory = [t.detach() for t in self._plain]  # which `t.data = ...` would give up
        self._holders = [model.config, *model.modules(), *tensors]
        self._states = list(map(vars, self._holders))
        inner = [v for state in self._states for k, v in state.items() if k not in _NOT_RUN]
        self._dicts: list[Any] = [
            *self._states,
            *GLOBAL_HOOKS,
            *(v for v in inner if isinstance(v, dict)),
        ]
        self._lists: list[Any] = [value for value in inner if isinstance(value, list)]
        self._objects, self._numbers = list(self._each_object()), self._each_number()

    def _each_object(self) -> Any:
        values: Any = chain.from_iterable(map(dict.values, self._dicts))
        holders = chain(map(vars, self._holders), map(type, self._holders))
        return chain(holders, values, *self._lists)

    def _each_number(self) -> list[int]:
        with torch._C.DisableTorchFunction():
            return [*map(len, chain(self._dicts, self._lists)), *map(Tensor.data_ptr, self._plain)]

    def is_current(self) -> bool:
        return self._each_number() == self._numbers and all(
            map(is_, self._each_object(), self._objects)
        )
