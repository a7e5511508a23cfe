"""The device that a command runs on."""

import argparse
import os
import re
import warnings
from pathlib import Path

import torch

from torchqkern._backends import cpu, cuda, mps

NAMES = "cpu, mps, cuda or cuda:<index>"
CPU = torch.device("cpu")
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))


def parse(text: str) -> torch.device:
    """A device that can be used. llama.cpp's names, such as CUDA0 and none, are taken too."""
    match = re.fullmatch(r"cpu|none|mps|(cuda)(?::?([0-9]{1,9}))?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"must be {NAMES}, got {text!r}")
    if match[0] == "mps" and (reason := mps.why_unavailable()):
        raise argparse.ArgumentTypeError(f"mps is not there: {reason}")
    if not match[1]:
        return torch.device("mps") if match[0] == "mps" else CPU
    index, (count, why_none) = int(match[2] or 0), _cuda_count()
    if index >= count:
        reason = why_none or f"torch sees {count} CUDA device{'s' * (count != 1)}"
        raise argparse.ArgumentTypeError(f"{text} is not there: {reason}")
    if reason := cuda.why_unusable(index):
        raise argparse.ArgumentTypeError(reason)
    return torch.device("cuda", index)


def _cuda_count() -> tuple[int, str | None]:
    """The GPUs that torch can use and, if there is none, why."""
    if torch.version.cuda is None:
        return 0, f"torch {torch.__version__} is not a CUDA build"
    with warnings.catch_warnings(record=True) as told:  # as of a driver too old for torch itself
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count(), None
    return 0, str(told[0].message) if told else "torch finds no GPU"


def default() -> torch.device:
    """The first GPU that can be used. Beside one that cannot, the CPU comes with a warning."""
    count, reason = _cuda_count()
    for index in range(count):
        if (reason := cuda.why_unusable(index)) is None:
            return torch.device("cuda", index)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if count or (not is_hidden and any(path.exists() for path in _DRIVER_FILES)):
        warnings.warn(
            f"the model runs on the CPU, as --device cpu would ask, and not on the GPU: {reason}",
            stacklevel=1,
        )
    return CPU


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or cuda.level(device.index) != "sm75"


def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.mps.get_name() if device.type == "mps" else cpu.cpu_name()


def wait(device: torch.device) -> None:
    """Until the device has done all that is queued, as a clock must before it is read."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
