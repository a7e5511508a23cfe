"""What this installation can run."""

from typing import Any

import torch

from torchqkern._backends import cpu, cuda, mps
from torchqkern._formats import FPX, GGML, KV, capabilities

__version__ = "0.1.0"

# What has run on which hardware, for each entry of info(). A test holds install.md's table to it.
CHECKED_ON = {
    "cpu": {
        "avx2, portable": "The test suite and the benchmarks, on an AMD EPYC (Zen 3).",
        "avx512": (
            "The test suite of commit 1248abb, on a Zen 4. Later changes have run under emulation "
            "only."
        ),
        "neon, i8mm": "Under qemu only, and not timed.",
    },
    "cuda": {
        "compute capability 9.0": (
            "1,810 device tests of commit 1248abb, on an H200. The matmul and attention kernels "
            "have since been rewritten. They, the fused layers, the graph that generate replays "
            "and experts on the CPU in a stream have run under emulation only, and are not timed."
        ),
        "7.5 to 8.9, 10.0 to 12.0": "Compiled with nvcc and emulated only.",
    },
    "mps": {
        "Metal": (
            "Emulated only: it has not run on Apple hardware, been through Apple's compiler, or "
            "been timed."
        ),
    },
    "distributed": {
        "gloo": "Two and three processes on one machine's CPU, and not timed.",
        "NCCL, several machines": "Not run.",
    },
}


def _checked_on(entry: str) -> str:
    return " ".join(f"{part}: {status}" for part, status in CHECKED_ON[entry].items())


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
            "checked_on": _checked_on("cpu"),
        },
        "cuda": {**cuda.describe(), "checked_on": _checked_on("cuda")},
        "mps": {**mps.describe(), "checked_on": _checked_on("mps")},
        "distributed": {"checked_on": _checked_on("distributed")},
        "formats": {"ggml": list(GGML), "fpx": list(FPX), "kv": list(KV), **capabilities()},
    }
