"""Moved to torchqkern._backends.layout."""

from torchqkern._backends.layout import FLOAT_DTYPES, check_device, packed_shape

__all__ = ["FLOAT_DTYPES", "check_device", "packed_shape"]
