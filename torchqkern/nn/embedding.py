"""TiedEmbedding. Pickled models name this module, so the class can never move."""

from torch import nn

from torchqkern.nn._module import QuantModule


class TiedEmbedding(QuantModule, nn.Embedding):
    """What `quantize_` makes of an nn.Embedding that shares the weight of a quantized Linear."""

    _quantized = ("weight",)
