"""torch.ops.torchqkern.*, with all that torch needs around the kernels; see docs/ops.md."""

from torchqkern._backends import cuda, mps
from torchqkern._ops import attention, autocast, autograd, fakes, fused, layer, library, moe

__all__ = ["attention", "autocast", "autograd", "fakes", "fused", "layer", "moe"]

cuda.load(library.LIBRARY)
mps.register(library.LIBRARY)
