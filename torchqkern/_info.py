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
                "AMD EPYC: portable and avx2; avx512 on Zen 5 for linear and MoE, and under "
                "emulation only for attention and the fused layers; neon has run under qemu "
                "only, and has not been timed"
            ),
        },
        "cuda": _cuda.describe(),
        "mps": _mps.describe(),
        "formats": {"ggml": list(GGML), "fpx": list(FPX), "kv": list(KV)},
    }
