"""The handle that Python-side registrations go through, once the native schemas are loaded."""

import torch

import torchqkern._backends.cpu  # noqa: F401

LIBRARY = torch.library.Library("torchqkern", "FRAGMENT")
ops = torch.ops.torchqkern
