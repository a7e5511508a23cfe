"""QuantLinear. Stored layers name this module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchqkern._weights.adapters import is_peft
from torchqkern._weights.linear import linear
from torchqkern._weights.rearranged import Arrangement, Rearranged
from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.nn._module import QuantModule, bias_parameter, check_activations, frozen


class QuantLinear(QuantModule, nn.Linear):
    """An nn.Linear whose `weight` is a frozen QuantTensor. The bias stays float, and may train."""

    _quantized = ("weight",)
    _float_class = nn.Linear
    activations: str | None = None

    def __init__(
        self, weight: QuantTensor, bias: Tensor | None = None, *, activations: str | None = None
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate and fill a float weight
        check_activations(activations)
        self._check_weight(weight, "weight")
        self.weight = frozen(weight)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias_parameter(bias, "bias", (self.out_features,)))
        self.activations = activations

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, format: str, *, activations: str | None = None
    ) -> QuantLinear:
        """A quantized copy of `linear`, which shares nothing with it."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        bias = linear.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer = cls(quantize(linear.weight, format), bias, activations=activations)
        return layer.train(linear.training)

    def _take_settings(self, settings: Mapping[str, Any]) -> None:
        """The order of the columns is the new weight's, whatever it was here."""
        super()._take_settings(settings)
        self._order_columns(settings.get("tiles"))

    def _order_columns(self, tiles: Sequence[int] | None) -> None:
        """Makes this a TiledLinear, or with None a plain one again."""
        if tiles is not None:
            if type(self) not in (QuantLinear, TiledLinear):
                raise ValueError(f"a {type(self).__name__} cannot take the weight of a TiledLinear")
            self.__class__, self.tiles = TiledLinear, tuple(tiles)
        elif type(self) is TiledLinear:
            self.__class__ = QuantLinear  # type: ignore[assignment]
            del self.tiles

    def forward(self, input: Tensor) -> Tensor:
        held: dict[str, Any] = self._parameters
        try:  # Module.__getattr__ would take a sixth of a small call
            weight, bias = held["weight"], held["bias"]
        except KeyError:  # wrappers and parametrizations turn parameters into attributes
            weight, bias = self.weight, self.bias
            if not isinstance(weight, QuantTensor):  # as peft's `target_parameters` makes it
                return F.linear(input, weight, bias)
        return linear(input, weight, bias, activations=self.activations)

    def extra_repr(self) -> str:
        mode = f", activations={self.activations}" if self.activations else ""
        return f"{super().extra_repr()}, format={self.weight.format}{mode}"  # type: ignore[attr-defined]


class TiledLinear(QuantLinear):
    """Its weight's columns are not in the order of its input, so it reorders the input.

    That makes a grid of `tiles[1]` by `tiles[0]` runs of features, and the columns are the
    transposed grid. Moving them would cut through the weight's blocks.
    """

    _settings = ("activations", "tiles")
    _float_class = nn.Linear
    tiles: tuple[int, ...]

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """peft, which adds an adapter to it, is shown the columns in the order of the input."""
        weight = self.__getattr__("weight")
        if is_peft(sys._getframe(1)) and isinstance(weight, QuantTensor):
            return Rearranged((weight,), Arrangement(tiles=self.tiles))
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = isinstance(value, Rearranged) and value.parts[0] is self._parameters.get(name)
        if not is_own:
            super().__setattr__(name, value)

    def _become_float(self, floats: Callable[[Any], nn.Parameter]) -> None:
        order = Arrangement(tiles=self.tiles)
        super()._become_float(lambda weight: nn.Parameter(order.to_float(floats(weight).detach())))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not isinstance(state_dict.get(prefix + "weight", self.weight), QuantTensor):
            self._order_columns(None)

    def forward(self, input: Tensor) -> Tensor:
        grid = input.unflatten(-1, (*self.tiles[::-1], -1))
        return super().forward(grid.transpose(-3, -2).flatten(-3))


_CONV1D = "transformers.pytorch_utils", "Conv1D"


def is_conv1d(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__qualname__) == _CONV1D


def as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """A value of the module's weight as (out_features, in_features)."""
    return weight.T if is_conv1d(module) else weight


class QuantConv1D(QuantLinear):
    """What `quantize_` makes of GPT-2's Conv1D, a Linear whose float weight is transposed."""

    _settings = ("activations", "transposed")
    transposed = True  # in a state dict, this tells a float layer how to take the weight
    nf: int
    nx: int
    in_features = property(lambda self: self.nx)  # type: ignore[assignment]
    out_features = property(lambda self: self.nf)  # type: ignore[assignment]

    def _has_float_form(self) -> bool:
        return True

    def _become_float(self, floats: Callable[[Any], nn.Parameter]) -> None:
        from transformers.pytorch_utils import Conv1D

        super()._become_float(lambda weight: nn.Parameter(floats(weight).detach().T.contiguous()))
        self.__class__ = Conv1D  # type: ignore[assignment]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Tensor) and not isinstance(weight, QuantTensor) and weight.dim() == 2:
            state_dict[prefix + "weight"] = weight.T  # in a copy that torch has made for this
        super()._load_from_state_dict(state_dict, prefix, *args)
