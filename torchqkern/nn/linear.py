"""QuantLinear. Stored layers name this module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from torchqkern._weights.linear import linear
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
    tiles: tuple[int, ...]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not isinstance(state_dict.get(prefix + "weight", self.weight), QuantTensor):
            self._order_columns(None)

    def forward(self, input: Tensor) -> Tensor:
        grid = input.unflatten(-1, (*self.tiles[::-1], -1))
        return super().forward(grid.transpose(-3, -2).flatten(-3))
