"""QuantEmbedding. Stored layers name this module."""

from __future__ import annotations

from torch import nn

from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.nn._module import QuantModule, frozen


class QuantEmbedding(QuantModule, nn.Embedding):
    """An nn.Embedding whose `weight` is a frozen QuantTensor. Rows come in the weight's dtype."""

    _quantized = ("weight",)
    _settings = ()
    _float_class = nn.Embedding

    def __init__(self, weight: QuantTensor) -> None:
        nn.Module.__init__(self)  # nn.Embedding's would allocate and fill a float weight
        self._check_weight(weight, "weight")
        self.weight = frozen(weight)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, format: str) -> QuantEmbedding:
        """A quantized copy of `embedding`, which shares nothing with it."""
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(f"embedding must be an nn.Embedding, got {type(embedding).__name__}")
        if type(embedding).forward is not nn.Embedding.forward:
            raise TypeError(
                f"embedding is a {type(embedding).__name__}, whose own forward would be lost; "
                "assign it a quantized weight instead"
            )
        if embedding.max_norm is not None:
            raise ValueError("embedding.max_norm must be None, since it rewrites the weight")
        layer = cls(quantize(embedding.weight, format))
        layer.padding_idx = embedding.padding_idx
        return layer.train(embedding.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}"  # type: ignore[attr-defined]
