"""What this installation can run."""

from typing import Any

import torch

from torchqkern._backends import cpu, cuda, mps
from torchqkern._formats import FPX, GGML, KV

__version__ = "0.1.0"


def info() -> dict[str, Any]:
    """The versions, the back ends and what each has been checked on, and the formats."""
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "cpu": {
            "name": cpu.cpu_name(),
            "isa": cpu.cpu_isa(),
            "isas": cpu.cpu_isas(),
            "threads": torch.get_num_threads(),
            "checked_on": (
                "portable and avx2 on an AMD EPYC; avx512 under emulation, and an earlier form on "
                "Zen 5; neon and i8mm under qemu only, and not timed"
            ),
        },
        "cuda": cuda.describe(),
        "mps": mps.describe(),
        "formats": {"ggml": list(GGML), "fpx": list(FPX), "kv": list(KV)},
    }
