"""Measures peak resident memory. Needs Linux and glibc."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) << 10


class ScratchMeter:
    """Counts from its creation, so that memory which an earlier call kept for reuse shows too."""

    def __init__(self) -> None:
        self._restart()
        self._before = _status_bytes("VmRSS")

    def _restart(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's VmHWM

    def highest(self) -> int:
        return _status_bytes("VmHWM") - self._before

    def peak(self, call: Callable[[], torch.Tensor]) -> int:
        """The most resident memory during `call`, less its output."""
        self._restart()
        output = call()
        return self.highest() - output.nbytes
