"""A cache's tensors outlast the grad mode that they were made in."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchqkern._weights.tensor import outside_inference_mode


def allocate(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that can be written in any grad mode."""
    if is_compiling():
        return torch.empty(shape, dtype=dtype, device=device)
    with outside_inference_mode():
        return torch.empty(shape, dtype=dtype, device=device)


def lasting(x: Tensor) -> Tensor:
    """A copy in such memory."""
    return allocate(*x.shape, dtype=x.dtype, device=x.device).copy_(x)
