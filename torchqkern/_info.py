"""What this installation can run."""

from typing import Any

import torch

from torchqkern import _cuda, _mps, _native
from torchqkern._formats import FPX, GGML, KV

__version__ = "0.1.0"


def info() -> dict[str, Any]:
    """The versions, the back ends and what each has been checked on, and the formats."""
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "cpu": {
            "name": _native.cpu_name(),
            "isa": _native.cpu_isa(),
            "isas": _native.cpu_isas(),
            "threads": torch.get_num_threads(),
            "checked_on": (
                "portable and avx2 on an AMD EPYC; avx512 under emulation, and an earlier form on "
                "Zen 5; neon and i8mm under qemu only, and not timed"
            ),
        },
        "cuda": _cuda.describe(),
        "mps": _mps.describe(),
        "formats": {"ggml": list(GGML), "fpx": list(FPX), "kv": list(KV)},
    }
