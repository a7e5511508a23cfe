"""Run every op of a device against the reference."""

import argparse
import re
import textwrap
import warnings
from collections.abc import Iterator

import torch

from torchqkern._backends import cuda, mps
from torchqkern._backends.mps import trust
from torchqkern._info import info
from torchqkern.cli import _check


def _device(text: str) -> torch.device:
    match = re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"must be cpu, mps, cuda or cuda:<index>, got {text!r}")
    if text == "mps" and (reason := mps.why_unavailable()):
        raise argparse.ArgumentTypeError(f"mps is not there: {reason}")
    if text in ("cpu", "mps"):
        return torch.device(text)
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise argparse.ArgumentTypeError(
            f"{text} is not there: torch {torch.__version__} sees {count} CUDA devices"
        )
    try:
        cuda.hooks().level(index)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return torch.device("cuda", index)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, default="cpu", help="cpu (the default), mps, cuda or cuda:<index>"
    )


def _on_metal(device: torch.device) -> Iterator[_check.Result]:
    """An op passes even if the reference stood in for its shader, so those are listed last."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", trust.WARNING)
        yield from _check.run(device)
    faults = [f"{kernel} {fault}" for kernel, fault in trust.FAULTS.items() if fault]
    yield _check.Result("mps", "shaders", len(trust.FAULTS), failures=faults)


def run(args: argparse.Namespace) -> int:
    about = info()
    on_cuda, on_mps = (args.device.type == type for type in ("cuda", "mps"))
    name = torch.cuda.get_device_name(args.device) if on_cuda else about["cpu"]["name"]
    print(f"torchqkern {about['version']}, torch {about['torch']}, {name}")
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
