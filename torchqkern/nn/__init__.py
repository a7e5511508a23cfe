"""Modules that hold quantized weights."""

from torchqkern.nn.experts import QuantExperts
from torchqkern.nn.linear import QuantLinear

__all__ = ["QuantExperts", "QuantLinear"]
