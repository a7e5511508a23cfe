"""Checks of the arguments that attention and the caches share."""

import operator
import warnings

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchqkern._weights.tensor import check_dtype, check_plain


def integer(value: int, name: str, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    value = value if isinstance(value, int) else operator.index(value)
    if (least is not None and value < least) or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return value


def check_device(device: torch.device, name: str) -> None:
    if device.type not in ("cpu", "cuda", "mps", "meta"):
        raise ValueError(
            f"{name} must be on cpu, cuda or mps, got {device}: torchqkern's attention has no "
            "kernel there"
        )


def cache_device(device: torch.device | str | int) -> torch.device:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device or a name such as 'cuda', got {device!r}")
    device = torch.device(device)
    check_device(device, "a cache")
    return device


def check_floats(x: Tensor, name: str, stored: Tensor) -> None:
    """What a cache that holds `stored` asks of the keys, values and queries that it is given."""
    if type(x) is not Tensor:
        check_plain(x, name)
    check_dtype(x.dtype, name)
    if not (x.is_cpu and stored.is_cpu) and x.device != stored.device:
        raise ValueError(
            f"{name} must be on the cache's device, {stored.device}; got {x.device}. A cache's "
            "constructor takes its device"
        )


def untracked(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """As a cache takes them."""
    if not (key.requires_grad or value.requires_grad):
        return key, value
    if torch.is_grad_enabled():
        warnings.warn(
            "no gradient flows to keys and values through a cache: run under torch.no_grad(), or "
            "train without the cache",
            stacklevel=3,
        )
    return key.detach(), value.detach()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, which will replay the ops and none of the Python."""
    return (
        not is_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def refuse_capture(what: str) -> None:
    if is_capturing():
        raise RuntimeError(
            f"{what} counts its positions on the host, so a CUDA graph of this call would replay "
            "it at the same length for ever. Capture the ops kv_write_slots and paged_attention, "
            "whose positions are tensors, or a model with Cache(layers=[StaticLayer(length), ...])"
        )
