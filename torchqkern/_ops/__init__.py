"""torch.ops.torchqkern.*, with all that torch needs around the kernels; see docs/ops.md."""

from torchqkern import _cuda, _mps
from torchqkern._ops import attention, autocast, autograd, fakes, library, moe, tiled

__all__ = ["attention", "autocast", "autograd", "fakes", "moe", "tiled"]

_cuda.load(library.LIBRARY)
_mps.register(library.LIBRARY)
