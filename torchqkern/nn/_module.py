"""What the modules with quantized weights share."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchqkern._weights.linear import not_quantized
from torchqkern._weights.tensor import QuantTensor


def frozen(weight: QuantTensor) -> nn.Parameter:
    """`weight` as a parameter. One that already is a parameter stays shared."""
    return weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)


def bias_parameter(bias: Tensor | None, name: str, shape: tuple[int, ...]) -> nn.Parameter | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or None, got {type(bias).__name__}")
    if bias.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(bias.shape)}")
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)


def check_activations(activations: str | None) -> None:
    if activations not in (None, "int8", "float"):
        raise ValueError(f"activations must be 'int8', 'float' or None, got {activations!r}")


def become(module: nn.Module, stand_in: nn.Module) -> None:
    """Turns the module into its stand-in, keeping its hooks and every reference to it."""
    common = vars(nn.Module())
    module.__class__ = type(stand_in)
    module._parameters, module._modules = stand_in._parameters, stand_in._modules
    vars(module).update({key: value for key, value in vars(stand_in).items() if key not in common})


class QuantModule(nn.Module):
    _quantized: ClassVar[tuple[str, ...]]  # the parameters that are QuantTensors

    def _check_weight(self, weight: QuantTensor, name: str) -> None:
        """Raises if the module could not run with this weight."""
        if not isinstance(weight, QuantTensor):
            raise not_quantized(weight, f"the {name} of a {type(self).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"{name} must be one matrix, got shape {tuple(weight.shape)}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self._quantized and param is not None:
            self._check_weight(param, name)  # type: ignore[arg-type]
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Converts the weights in place, and all of them before anything else changes.

        Module would use swap_tensors, which refuses a weight that torch.compile has seen.
        """
        weights: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(p, QuantTensor)
        }
        converted: dict[str, Any] = {name: fn(weight) for name, weight in weights.items()}
        for name, new in converted.items():
            self._check_weight(new, name)
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)
        for name, new in converted.items():
            if torch._has_compatible_shallow_copy_type(weights[name], new):
                weights[name].data = new
            else:  # to or from the meta device
                self._parameters[name] = nn.Parameter(new, False)
        return self
