"""The command-line options that the CPU benchmarks share."""

import argparse
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import torchqkern as tq
from benchmarks.ggml import Ggml
from torchqkern._backends import cpu
from torchqkern._formats import GGML
from torchqkern.cli._options import integer, weight_format

positive, format_name = integer(1), weight_format


def any_format(text: str) -> str:
    """One with no encoder too, for a benchmark that can take random blocks."""
    return text.lower() if text.lower() in GGML else format_name(text)


def _library(text: str) -> tuple[str, Path]:
    name, _, path = text.rpartition("=")
    return name or "ggml", Path(path).expanduser()


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--isa", choices=cpu.cpu_isas(), default=cpu.cpu_isa())
    add_threads_and_json(parser)
    return parser


def add_threads_and_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")


def add_race(parser: argparse.ArgumentParser, seconds: float) -> None:
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="time a row for at least this long"
    )


def add_libraries(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ggml",
        type=_library,
        action="append",
        default=[],
        metavar="[NAME=]PATH",
        help="a library with ggml's API, or its folder; repeat it, with names, for several",
    )


def libraries(args: argparse.Namespace) -> dict[str, Ggml]:
    loaded = {name: Ggml(path) for name, path in args.ggml}
    if len(loaded) < len(args.ggml):
        raise SystemExit("--ggml needs a different name for each library: --ggml NAME=PATH")
    return loaded


def setting(threads: int) -> dict[str, object]:
    """For a report."""
    return {
        "cpu": cpu.cpu_name(),
        "isa": cpu.cpu_isa(),
        "threads": threads,
        "torchqkern": tq.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


@contextmanager
def applied(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    """Applies the ISA and the thread count, and gives the setting for a report."""
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    with cpu.using_cpu_isa(args.isa), torch.no_grad():
        yield setting(args.threads)
