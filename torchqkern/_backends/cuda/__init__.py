"""Loads the CUDA library where it can run, and says why where it cannot."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from torchqkern._backends.cuda import probes
from torchqkern._backends.cuda.hooks import Hooks

LIBRARY_PATH = Path(__file__).parent.with_name("_C_cuda.abi3.so")
# A weight says what is missing when it is moved.
_OPS_WITHOUT_A_WEIGHT = (
    "attention",
    "paged_attention",
    "kv_write",
    "kv_write_slots",
    "kv_read",
    "hadamard",
    "add_norm",
    "rope",
    "rope_write",
    "route",
    "causal_conv",
    "gated_delta",
)


@cache
def _load() -> Hooks | str:
    """The library, or the reason why there is none. Does not start CUDA."""
    if not LIBRARY_PATH.is_file():
        return "this build of torchqkern is for CPU alone; build it again with nvcc on PATH"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    try:
        torch.ops.load_library(str(LIBRARY_PATH))
    except OSError as error:
        return f"{LIBRARY_PATH} does not load: {error.__cause__ or error}"
    return Hooks(LIBRARY_PATH)


def load(library: torch.library.Library) -> None:
    """Registers the CUDA kernels, or else the reason why there are none, after the schemas."""
    if isinstance(_load(), str) and torch.version.cuda is not None:
        for name in _OPS_WITHOUT_A_WEIGHT:
            library.impl(name, lambda *arguments: hooks(), "CUDA")


def runs(tensor: torch.Tensor) -> bool:
    """Whether these kernels get the tensor's ops. The emulator takes this function's place."""
    return tensor.is_cuda


def for_widened(x: torch.Tensor, dtype: torch.dtype, activations: Any) -> Any:
    """The `activations` for FP32 rows that stand for rows of `dtype`.

    "int8" there runs them on the 16-bit kernels, at FP16's precision and with FP32's range.
    """
    return "int8" if dtype != torch.float32 and runs(x) else activations


def is_loaded() -> bool:
    return not isinstance(_load(), str)


def hooks() -> Hooks:
    """Raises, with the reason, if the CUDA kernels are not loaded."""
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(f"torchqkern cannot use CUDA: {loaded}")
    return loaded


def level(index: int) -> str:
    """`Hooks.level` of a device that torch sees. It starts CUDA there."""
    loaded = hooks()
    with torch.cuda.device(index):  # the library makes it current, for torch too
        return loaded.level(index)


def why_unusable(index: int) -> str | None:
    try:
        level(index)
    except RuntimeError as error:
        return str(error)
    return None


def _describe_device(index: int) -> str:
    state = why_unusable(index) or f"{level(index)} kernels"
    return f"cuda:{index} {torch.cuda.get_device_name(index)}: {state}"


def describe() -> dict[str, Any]:
    loaded = _load()
    state: dict[str, Any]
    if isinstance(loaded, str):
        state = {"available": False, "reason": loaded}
    elif not torch.cuda.is_available():
        state = {"available": False, "reason": "torch finds no GPU"}
    else:
        indices = range(torch.cuda.device_count())
        state = {"available": True, "devices": [_describe_device(index) for index in indices]}
        if all(map(why_unusable, indices)):
            state |= {"available": False, "reason": why_unusable(0)}
    return {"built": LIBRARY_PATH.is_file(), **state}


def check_primitives(device: torch.device) -> list[tuple[str, bool]]:
    """For each primitive that the device has, whether it behaves as the emulator's."""
    found = probes.digests(hooks(), device)
    return [(name, digest == probes.RECORDED[name]) for name, digest in found.items()]
