"""Run every op of a device against the reference."""

import argparse
import re

import torch

from torchqkern import _check, _cuda
from torchqkern._info import info


def _device(text: str) -> torch.device:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:<index>, got {text!r}")
    if text == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise argparse.ArgumentTypeError(
            f"{text} is not there: torch {torch.__version__} sees {count} CUDA devices"
        )
    try:
        _cuda.hooks().level(index)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return torch.device("cuda", index)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, default="cpu", help="cpu (the default), cuda or cuda:<index>"
    )


def run(args: argparse.Namespace) -> int:
    about = info()
    on_cpu = args.device.type == "cpu"
    name = about["cpu"]["name"] if on_cpu else torch.cuda.get_device_name(args.device)
    print(f"torchqkern {about['version']}, torch {about['torch']}, {name}")
    cases = failures = 0
    for result in _check.run(args.device):
        verdict = "FAILED" if result.failures else "ok"
        print(f"{result.backend:10}{result.name:24}{verdict:8}{result.summary}", flush=True)
        for failure in result.failures:
            print(f"    {failure}")
        cases, failures = cases + result.cases, failures + len(result.failures)
    print(f"{failures} of {cases} cases FAILED" if failures else f"all {cases} cases passed")
    return 1 if failures else 0
