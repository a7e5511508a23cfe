"""QuantLinear. Stored layers name this module."""

from __future__ import annotations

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
