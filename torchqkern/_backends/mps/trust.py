"""A shader is used only once it has compiled, and agreed with the reference, on this machine."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Each kernel that has been checked, and what is wrong with it, if anything.
FAULTS: dict["Kernel", str | None] = {}
WARNING = "torchqkern's Metal kernel"  # how the warning begins
_checking = threading.RLock()

Samples = Iterator[tuple[Any, ...]]


class Kernel(ABC):
    """A frozen dataclass, whose fields choose what is compiled."""

    # These two take the same arguments, and write their results into some of them.
    launch: Callable[..., None]
    plain: Callable[..., None]  # the reference in FP32, as MPS has no float64; on any device

    @abstractmethod
    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        """Small arguments that reach the shader's branches, on the CPU."""

    def compare(self, actual: list[Any], expected: list[Any]) -> None:
        """Raises AssertionError unless the arguments are alike after `launch` and `plain`."""
        for ours, theirs in zip(actual, expected, strict=True):
            if isinstance(ours, Tensor) and ours.numel():
                tolerance = size = 0.0
                if ours.is_floating_point():
                    tolerance = max(1e-4, torch.finfo(ours.dtype).eps)
                    size = float(theirs.float().nan_to_num(0, 0, 0).abs().mean())
                torch.testing.assert_close(
                    ours, theirs, rtol=tolerance, atol=tolerance * size, equal_nan=True
                )

    def run(self, first: Tensor, *rest: Any) -> None:
        try:
            fault = FAULTS[self]
        except KeyError:
            fault = _check(self, first.device)
        if fault is None:
            self.launch(first, *rest)
        else:
            with torch.autocast(first.device.type, enabled=False):
                self.plain(first, *rest)


def _copies(arguments: Any, device: torch.device | str) -> list[Any]:
    return [a.to(device, copy=True) if isinstance(a, Tensor) else a for a in arguments]


def _find_fault(kernel: Kernel, device: torch.device) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)

    def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)

    if device.type == "mps":
        torch.mps.synchronize()  # an earlier report is no fault of this kernel
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        for sample in kernel.samples(randn):
            actual, expected = _copies(sample, device), _copies(sample, "cpu")
            kernel.plain(*expected)
            try:
                kernel.launch(*actual)
                actual = _copies(actual, "cpu")
            except Exception as error:  # torch raises SyntaxError for a shader, among others
                return f"does not compile or run: {error}"
            try:
                kernel.compare(actual, expected)
            except AssertionError as error:
                return f"disagrees with the reference: {' '.join(str(error).split())}"
    return None


def _check(kernel: Kernel, device: torch.device) -> str | None:
    with _checking:
        if kernel not in FAULTS:
            fault = FAULTS[kernel] = _find_fault(kernel, device)
            if fault is not None:
                warnings.warn(
                    f"{WARNING} {kernel} {fault}\nThe reference takes its place on {device}, "
                    "and is much slower. Please report this, with the output of "
                    "`python -m torchqkern check --device mps`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return FAULTS[kernel]
