"""Runs every op of a device against the reference, for `python -m torchqkern check`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from torchqkern._backends import cpu, cuda
from torchqkern._formats import FPX, GGML, KV, KV_DTYPES, lookup
from torchqkern.cli._check import attention, layer, weights
from torchqkern.cli._check.measures import (
    BF16_ATTENTION_SLACK,
    FFN_SLACK,
    Cases,
    activation_modes,
    error_bound,
    relative_error,
)

__all__ = [
    "BF16_ATTENTION_SLACK",
    "FFN_SLACK",
    "Result",
    "activation_modes",
    "error_bound",
    "relative_error",
    "run",
]

Check = Callable[[str, torch.device], Cases]


@dataclass
class Result:
    """All the cases of one op on one back end."""

    backend: str
    name: str
    cases: int = 0
    worst: float = 0.0
    failures: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        error = f", largest relative error {self.worst:.1e}" if self.worst else ""
        return f"{self.cases} {'case' if self.cases == 1 else 'cases'}{error}"


def _checks(device: torch.device) -> list[tuple[str, Check, tuple[str, ...]]]:
    """Each check of the device, with its name and its formats."""
    held = tuple(format for format in GGML + FPX if device.type in lookup(format).backends)
    encoded = tuple(format for format in held if lookup(format).encoder)
    return [
        *(
            (name, check, encoded if name == "quantize" else held)
            for name, check in weights.CHECKS.items()
            if name != "quantize" or device.type == "cpu"
        ),
        ("fused_linear", weights.fused, ("q4_k", "q6_k", "fp6_e3m2")),
        *[("experts on the CPU", weights.experts_on_cpu, ("q4_k", "fp6_e3m2"))]
        * (device.type == "cuda"),
        ("kv rows", attention.kv_rows, KV),
        ("hadamard", attention.hadamard, tuple(KV_DTYPES)),
        ("attention", attention.dense, KV),
        ("paged_attention", attention.paged, KV),
        ("decode", attention.decode, (*KV_DTYPES, "q8_0", "q4_0")),
        ("attention by head size", attention.sizes, tuple(KV_DTYPES)),
        *((name, check, tuple(KV_DTYPES)) for name, check in layer.CHECKS.items()),
        ("rope_write", layer.rope_write, KV),
    ]


def _run_checks(backend: str, device: torch.device) -> Iterator[Result]:
    for name, check, formats in _checks(device):
        result = Result(backend, name)
        for format in formats:
            try:
                for case, error, bound in check(format, device):
                    result.cases += 1
                    result.worst = max(result.worst, error)
                    if error > bound:
                        result.failures.append(f"{format}, {case}: {error:.2e} > {bound:.2e}")
            except Exception as fault:  # one broken kernel must not hide the state of the rest
                result.cases += 1
                result.failures.append(f"{format}: {type(fault).__name__}: {fault}")
        yield result


@contextmanager
def _one_thread() -> Iterator[None]:
    """For the references: many thousands of small ops, which take one thread a few seconds.

    Each would otherwise wait for all of torch's threads, and on a busy host or in a container that
    sees more cores than it may use, those waits take many times as long as the work.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(device: torch.device) -> Iterator[Result]:
    """On a CPU, checks every instruction set that it has; on a GPU, its primitives come first."""
    if device.type == "cuda":
        for name, passed in cuda.check_primitives(device):
            yield Result("cuda", name, 1, failures=[] if passed else ["differs from its model"])
    if device.type != "cpu":
        with _one_thread():
            yield from _run_checks(device.type, device)
    else:
        for isa in cpu.cpu_isas():
            with cpu.using_cpu_isa(isa):
                yield from _run_checks(isa, device)
