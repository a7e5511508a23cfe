"""Modules that hold quantized weights, and attention."""

from torchqkern.nn.attention import Attention
from torchqkern.nn.embedding import QuantEmbedding
from torchqkern.nn.experts import QuantExperts
from torchqkern.nn.linear import QuantLinear

__all__ = ["Attention", "QuantEmbedding", "QuantExperts", "QuantLinear"]
