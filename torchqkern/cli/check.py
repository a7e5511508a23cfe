"""Run every op of a device against the reference."""

import argparse
import textwrap
import warnings
from collections.abc import Iterator

import torch

from torchqkern._backends import mps
from torchqkern._backends.mps import trust
from torchqkern._info import __version__
from torchqkern.cli import _check, _devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-dev",
        "--device",
        type=_devices.parse,
        default="cpu",
        help=f"{_devices.NAMES} (default: cpu)",
    )


def _on_metal(device: torch.device) -> Iterator[_check.Result]:
    """An op passes even if the reference stood in for its shader, so those are listed last."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", trust.WARNING)
        yield from _check.run(device)
    faults = [f"{kernel} {fault}" for kernel, fault in trust.FAULTS.items() if fault]
    yield _check.Result("mps", "shaders", len(trust.FAULTS), failures=faults)


def run(args: argparse.Namespace) -> int:
    on_mps = args.device.type == "mps"
    print(f"torchqkern {__version__}, torch {torch.__version__}, {_devices.name(args.device)}")
    if on_mps:
        print(*(f"{key}: {value}" for key, value in mps.machine().items()), sep="\n")
    cases = failures = 0
    for result in (_on_metal if on_mps else _check.run)(args.device):
        verdict = "FAILED" if result.failures else "ok"
        print(f"{result.backend:10}{result.name:24}{verdict:8}{result.summary}", flush=True)
        for failure in result.failures:
            print(textwrap.indent(failure, "    "))
        cases, failures = cases + result.cases, failures + len(result.failures)
    print(f"{failures} of {cases} cases FAILED" if failures else f"all {cases} cases passed")
    return 1 if failures else 0
