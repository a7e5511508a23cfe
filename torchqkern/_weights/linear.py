"""The functions that compute with a QuantTensor."""

from torch import Tensor

from torchqkern._ops import autograd
from torchqkern._weights.tensor import QuantTensor


def not_quantized(value: object, name: str) -> TypeError:
    return TypeError(
        f"{name} must be a QuantTensor, got {type(value).__name__}; "
        "make one with torchqkern.quantize"
    )


def linear(
    x: Tensor, weight: QuantTensor, bias: Tensor | None = None, *, activations: str | None = None
) -> Tensor:
    """x @ weight.T + bias, in x's dtype.

    x: (..., in_features); weight: (out_features, in_features); bias: (out_features,).
    `activations` is "int8" (x is quantized in blocks; the default for GGML formats) or "float"
    (the default for FPx).
    """
    if not isinstance(weight, QuantTensor):
        raise not_quantized(weight, "weight")
    return autograd.linear(
        x, weight._packed, weight._scales, bias, *weight._description, activations
    )
