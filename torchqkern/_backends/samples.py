"""Weights to check and time kernels on, in any format."""

import torch
from torch import Tensor

from torchqkern._formats import lookup, random_canonical


def sample_canonical(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """(data, scales) of `weight` or, for a format with no encoder, random ones of its shape."""
    if lookup(format).encoder:
        return torch.ops.torchqkern.quantize(weight, format)
    return random_canonical(format, *weight.shape, generator=torch.Generator("cpu").manual_seed(0))
