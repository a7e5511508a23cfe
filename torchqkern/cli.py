"""The command line: `python -m torchqkern` and `torchqkern`."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

import torch

from torchqkern import _check, _cuda, info


def _print_tree(tree: dict[str, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict):
            print(f"{indent}{key}:")
            _print_tree(value, indent + "  ")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(f"{indent}{key}: {text}")


def _run_info(args: argparse.Namespace) -> int:
    if args.json:
        print(json.dumps(info(), indent=2))
    else:
        _print_tree(info())
    return 0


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


def _run_check(args: argparse.Namespace) -> int:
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchqkern", description="llama.cpp-class quantized inference inside PyTorch"
    )
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("info", help="show the build, the back ends and the formats")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_run_info)

    command = commands.add_parser("check", help="run every op of a device against the reference")
    command.add_argument(
        "--device", type=_device, default="cpu", help="cpu (the default), cuda or cuda:<index>"
    )
    command.set_defaults(run=_run_check)

    args = parser.parse_args(argv)
    return args.run(args)
