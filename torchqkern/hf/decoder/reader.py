"""Notes all that was read from a layer, and tells in one pass whether any of it has been replaced.

Walking the modules takes longer than a small layer's arithmetic, so it is done once.
"""

import sys
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchqkern._architectures.layer import Norm
from torchqkern._formats import GGML
from torchqkern.nn import QuantLinear
from torchqkern.nn.experts import TransformersExperts
from torchqkern.nn.linear import TiledLinear

_TABLES = ("_parameters", "_buffers", "_modules")


class NotFused(Exception):
    """Says why a part of the layer has to be called as a module."""


class NormWeights(NamedTuple):
    weight: Tensor
    eps: float
    offset: float


class Matrix(NamedTuple):
    """A quantized weight, or a stack of them."""

    packed: Tensor
    scales: Tensor
    bias: Tensor | None
    format: str
    rows: int
    columns: int
    activations: str | None

    @property
    def is_int8_on_the_cpu(self) -> bool:
        return self.activations == "int8" if self.activations else self.format in GGML


class Reader:
    """Keeps flat lists with no repeats: each object that the check touches is a cache miss."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._places: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        # torch.utils.swap_tensors gives an object another's dict, and quantize_ another class.
        self._holders: list[Any] = []
        self._states: list[dict[str, Any]] = []
        self._classes: list[type] = []
        self._hooks: list[dict[int, Any]] = []
        self._hook_counts: list[int] = []
        self._reordered: set[int] = set()

    def is_current(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._places, self._names), self._values))
            and all(map(is_, map(vars, self._holders), self._states))
            and list(map(type, self._holders)) == self._classes
            and list(map(len, self._hooks)) == self._hook_counts
        )

    def __call__(self, holder: Any, name: str | None, default: Any = None) -> Any:
        """The attribute, parameter or submodule of this name."""
        if name is None:
            return default
        state = self.state(holder)
        for table in _TABLES:
            if name in state.get(table, ()):
                self._watch(state, table)
                self._watch(state[table], name)
                return state[table][name]
        self._watch(state, name)  # if it is the class's, the instance may yet override it
        return state.get(name, getattr(type(holder), name, default))

    def state(self, holder: Any) -> dict[str, Any]:
        state = vars(holder)
        if (id(holder), "") not in self._seen:
            self._seen.add((id(holder), ""))
            self._holders.append(holder)
            self._states.append(state)
            self._classes.append(type(holder))
        return state

    def hooks(self, module: nn.Module) -> list[Any]:
        """All that a call of the module would run beside its class's forward."""
        state, tables = self.state(module), [module._forward_pre_hooks, module._forward_hooks]
        if self._watch(state, "forward"):
            self._hooks += tables
            self._hook_counts += map(len, tables)
        found = [state.get("forward"), *tables[0].values(), *tables[1].values()]
        return [hook for hook in found if hook is not None]

    def child(self, layer: nn.Module, name: str) -> Any:
        """Of the layer itself, which holds this reader, and so must not be held by it."""
        self._watch(layer._modules, name)
        return layer._modules.get(name)

    def plain(self, module: nn.Module, name: str) -> Tensor:
        if type(tensor := self(module, name)) not in (Tensor, nn.Parameter):
            raise NotFused(f"a {type(module).__name__}'s {name} is a {type(tensor).__name__}")
        return tensor  # type: ignore[no-any-return]

    def norm(self, module: nn.Module, kind: Norm) -> NormWeights:
        return NormWeights(self.plain(module, "weight"), self(module, kind.eps), kind.offset)

    def tiles(self, module: nn.Module) -> Any:
        """Those of a TiledLinear, whose input the caller thereby undertakes to reorder."""
        if type(module) is not TiledLinear:
            return None
        self._reordered.add(id(module))
        return self(module, "tiles")

    def matrix(self, module: nn.Module, name: str = "weight") -> Matrix:
        if self.hooks(module):
            raise NotFused("a projection has a hook")
        if not (
            type(module) in (QuantLinear, TransformersExperts) or id(module) in self._reordered
        ):
            raise NotFused(f"a projection is a {type(module).__module__}.{type(module).__name__}")
        weight, activations = self(module, name), self(module, "activations")
        if activations not in (None, "int8", "float"):
            raise NotFused(f"activations is {activations!r}")
        bias = None if self(module, "bias") is None else self.plain(module, "bias")
        packed = self(weight, "_packed")  # which is replaced only together with the rest
        format, rows, columns = weight._description
        return Matrix(packed, weight._scales, bias, format, rows, columns, activations)

    def experts(self, module: nn.Module) -> list[Matrix]:
        """Gate and up, together or apart, and then down."""
        names = [name for name in ("gate_up", "gate", "up") if self(module, name) is not None]
        return [self.matrix(module, name) for name in (*names, "down")]

    def _watch(self, place: dict[str, Any], name: str) -> bool:
        """Tells whether it is new."""
        if (id(place), name) in self._seen:
            return False
        self._seen.add((id(place), name))
        self._places.append(place)
        self._names.append(sys.intern(name))
        self._values.append(place.get(name))
        return True
