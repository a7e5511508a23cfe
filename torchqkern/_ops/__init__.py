"""torch.ops.torchqkern.*, with all that torch needs around the kernels; see docs/ops.md."""

from torchqkern import _cuda
from torchqkern._ops import autocast, autograd, fakes, tiled

__all__ = ["autocast", "autograd", "fakes", "tiled"]

_cuda.load()
