"""The Metal back end: the ops for tensors on "mps", as Python around the shaders of csrc/mps.

An op (ops.py) has its arguments checked as the CPU's are, allocates, and runs kernels. A kernel is
a shader's launch, its twin in plain torch, and the samples on which the two must agree before the
shader is used (trust.py). Nothing is compiled until then.
"""

import os
import platform
from typing import Any

import torch

from torchqkern._backends.mps import ops, trust


def register(library: torch.library.Library) -> None:
    for name, kernel in ops.KERNELS.items():
        library.impl(name, kernel, "MPS")


def why_unavailable() -> str | None:
    if not torch.backends.mps.is_built():
        return f"torch {torch.__version__} is not an MPS build"
    return None if torch.backends.mps.is_available() else "torch finds no Metal device"


def machine() -> dict[str, str]:
    """What a bug report needs to say of a Mac."""
    settings = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("PYTORCH_MPS_")]
    return {
        "gpu": torch.backends.mps.get_name(),
        "memory": f"{torch.mps.recommended_max_memory() / 2**30:.1f} GiB",
        "macos": f"{platform.mac_ver()[0]} on {platform.machine()}",
        "python": platform.python_version(),
        "settings": " ".join(settings) or "none",
    }


def describe() -> dict[str, Any]:
    reason = why_unavailable()
    if reason is not None:
        return {"available": False, "reason": reason}
    fallbacks = [str(kernel) for kernel, fault in trust.FAULTS.items() if fault]
    return {"available": True, **machine(), "fallbacks": fallbacks}
