"""Modules that hold quantized weights."""

from torchqkern.nn.linear import QuantLinear

__all__ = ["QuantLinear"]
