"""Lists a decoder layer's weights and settings for the native ops, which csrc/cpu/layer/ reads.

Walking the modules takes longer than a small layer's arithmetic, so it is done once. A `Reader`
notes all that was read, and can tell in one pass whether any of it has been replaced since.
"""

import sys
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._formats import GGML
from torchqkern.nn import QuantLinear
from torchqkern.nn.experts import TransformersExperts

Arguments = tuple[list[Tensor], Tensor, str]

_IS_GELU = {"SiLUActivation": False, "SiLU": False, "silu": False}
_IS_GELU |= {"GELUTanh": True, "gelu_tanh": True}


class NotNative(Exception):
    """A part of the layer has to be called as a module."""


class Reader:
    """Keeps flat lists with no repeats: each object that the check touches is a cache miss."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._places: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []  # quantize_ changes them in place
        self._hooks: list[dict[int, Any]] = []
        self._hook_counts: list[int] = []

    def is_current(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._places, self._names), self._values))
            and list(map(type, self._modules)) == self._classes
            and list(map(len, self._hooks)) == self._hook_counts
        )

    def __call__(self, holder: Any, name: str, default: Any = None) -> Any:
        """The attribute, parameter or submodule of this name."""
        state = vars(holder)
        for place in (state.get("_parameters", {}), state.get("_modules", {}), state):
            if name in place:
                self._watch(place, name)
                return place[name]
        if hasattr(type(holder), name):  # a default that the instance may yet override
            self._watch(state, name)
        return getattr(type(holder), name, default)

    def hooks(self, module: nn.Module) -> list[Any]:
        """All that a call of the module would run beside its class's forward. Notes the class."""
        tables = [module._forward_pre_hooks, module._forward_hooks]
        if self._watch(vars(module), "forward"):
            self._modules.append(module)
            self._classes.append(type(module))
            self._hooks += tables
            self._hook_counts += map(len, tables)
        found = [vars(module).get("forward"), *tables[0].values(), *tables[1].values()]
        return [hook for hook in found if hook is not None]

    def _watch(self, place: dict[str, Any], name: str) -> bool:
        """Tells whether it is new."""
        if (id(place), name) in self._seen:
            return False
        self._seen.add((id(place), name))
        self._places.append(place)
        self._names.append(sys.intern(name))
        self._values.append(place.get(name))
        return True


class Parts:
    """Each method appends what the method of that name in parts.h takes."""

    def __init__(self, read: Reader) -> None:
        self.read = read
        self.tensors: list[Tensor] = []
        self.settings: list[float] = []
        self.formats = ""

    def arguments(self) -> Arguments:
        settings = torch.tensor(self.settings, dtype=torch.float64, device="cpu")
        return self.tensors, settings, self.formats

    def add(self, *settings: float) -> None:
        self.settings += settings

    def tensor(self, module: nn.Module, name: str) -> None:
        value = self.read(module, name)
        if type(value) not in (Tensor, nn.Parameter):
            raise NotNative
        self.tensors.append(value)

    def norm(self, module: nn.Module) -> None:
        """Gemma's norms alone call their epsilon `eps`, and add 1 to their weight."""
        self.tensor(module, "weight")
        eps = self.read(module, "eps")
        self.add(*(self.read(module, "variance_epsilon"), 0) if eps is None else (eps, 1))

    def optional_norm(self, module: nn.Module | None) -> None:
        self.add(module is not None)
        if module is not None:
            self.norm(module)

    def projection(self, module: nn.Module, name: str = "weight") -> None:
        if self.read.hooks(module) or type(module) not in (QuantLinear, TransformersExperts):
            raise NotNative
        weight, activations = self.read(module, name), self.read(module, "activations")
        if activations not in (None, "int8", "float"):
            raise NotNative
        format, rows, columns = weight._description
        self.tensors += [self.read(weight, "_packed"), weight._scales]  # replaced only together
        self.formats += f"{format} "
        self.add(rows, columns, activations == "int8" if activations else format in GGML)

    def linear(self, module: nn.Module) -> None:
        self.projection(module)
        has_bias = self.read(module, "bias") is not None
        self.add(has_bias)
        if has_bias:
            self.tensor(module, "bias")

    def feed_forward(self, block: nn.Module) -> None:
        read = self.read
        if (experts := read(block, "experts")) is None:
            self.add(1, 1, False)
            activation = type(read(block, "act_fn") or read(block, "activation_fn")).__name__
            layers = [read(block, f"{name}_proj") for name in ("gate_up", "gate", "up", "down")]
            weights = [(layer, "weight") for layer in layers if layer is not None]
            extras = [read(layer, "bias") for layer, _ in weights]
        else:
            router = read(block, "router") or read(block, "gate")
            self.add(read(experts, "num_experts", 1), read(router, "top_k"), True)
            self.tensor(router, "weight")
            self.add(read(router, "norm_topk_prob", True))
            activation = read(experts, "activation")
            names = ("gate_up", "gate", "up", "down")
            weights = [(experts, name) for name in names if read(experts, name) is not None]
            extras = [read(experts, "gate_up_bias"), read(experts, "down_bias")]
            extras.append(read(block, "shared_expert"))
        if activation not in _IS_GELU or any(extra is not None for extra in extras):
            raise NotNative
        self.add(_IS_GELU[activation])
        self.projection(*weights[0])
        self.add(len(weights) == 2)
        for module, name in weights[1:]:
            self.projection(module, name)
