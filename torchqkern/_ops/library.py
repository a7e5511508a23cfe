"""The handle that Python-side registrations go through, once the native schemas are loaded."""

import torch

from torchqkern._backends.schemas import ops

__all__ = ["LIBRARY", "ops"]

LIBRARY = torch.library.Library("torchqkern", "FRAGMENT")
