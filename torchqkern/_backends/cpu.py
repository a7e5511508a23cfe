"""Loads the CPU library, and chooses its instruction set."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_LIBRARY_PATH = Path(__file__).with_name("_C.abi3.so")
_OLDEST_TORCH = (2, 10)


def _load() -> ctypes.CDLL:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(f"torchqkern needs torch 2.10 or newer, got {torch.__version__}")
    rebuild = "run `pip install --no-build-isolation -e .` in the source tree"
    if not _LIBRARY_PATH.is_file():
        raise ImportError(f"torchqkern is not built: {_LIBRARY_PATH} is missing; {rebuild}")
    try:
        torch.ops.load_library(str(_LIBRARY_PATH))
    except OSError as error:
        raise ImportError(
            f"{_LIBRARY_PATH} does not load with torch {torch.__version__} "
            f"({error.__cause__ or error}); to build it again, {rebuild}"
        ) from error
    library = ctypes.CDLL(str(_LIBRARY_PATH))
    library.tq_cpu_isas.restype = library.tq_cpu_isa.restype = ctypes.c_char_p
    library.tq_set_cpu_isa.argtypes = [ctypes.c_char_p]
    return library


_library = _load()


def cpu_isas() -> list[str]:
    """The instruction sets that are built in and that this CPU runs, best last."""
    return _library.tq_cpu_isas().decode().split()


def cpu_isa() -> str:
    return _library.tq_cpu_isa().decode()


def _set_cpu_isa(name: str, argument: str) -> None:
    if _library.tq_set_cpu_isa(os.fsencode(name.lower())) != 0:
        raise ValueError(
            f"{argument} must be an instruction set that this CPU runs: {', '.join(cpu_isas())}; "
            f"got {name!r}"
        )


@contextmanager
def using_cpu_isa(name: str) -> Iterator[None]:
    """Switches the whole process to `name`; for checks and benchmarks."""
    before = cpu_isa()
    _set_cpu_isa(name, "name")
    try:
        yield
    finally:
        _set_cpu_isa(before, "name")


def host_ffn() -> object:
    """The entry point by which the CUDA library has a stream call the CPU's moe_ffn."""
    return _library.tq_cpu_host_ffn


def cpu_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


if _requested := os.environ.get("TORCHQKERN_ISA"):
    _set_cpu_isa(_requested, "TORCHQKERN_ISA")
