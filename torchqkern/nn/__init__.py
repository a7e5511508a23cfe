"""Modules that hold quantized weights."""

from torchqkern.nn.embedding import QuantEmbedding
from torchqkern.nn.experts import QuantExperts
from torchqkern.nn.linear import QuantLinear

__all__ = ["QuantEmbedding", "QuantExperts", "QuantLinear"]
