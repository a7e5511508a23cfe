"""The command line: `python -m torchqkern` and `torchqkern`.

A command is a module with `add_arguments` and `run`. It imports transformers only once it runs.
"""

import argparse
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torchqkern.cli import (
    bench,
    check,
    compare,
    generate,
    imatrix,
    info,
    perplexity,
    quantize,
    serve,
)
from torchqkern.cli._console import line, note, plain, reason

_COMMANDS: dict[str, Any] = {
    "info": info,
    "check": check,
    "imatrix": imatrix,
    "quantize": quantize,
    "generate": generate,
    "serve": serve,
    "perplexity": perplexity,
    "bench": bench,
    "bench compare": compare,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage."""
        self.exit(2, f"{self.prog}: error: {line(message)}\n")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """argparse would read llama.cpp's other flags, such as -fa, as -f with the value "a"."""
        return super()._get_option_tuples(option_string) if option_string[2:].isdigit() else []


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torchqkern", description="llama.cpp-class quantized inference inside PyTorch"
    )
    commands = parser.add_subparsers(metavar="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__.splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show tracebacks and transformers' log"
        )
        command.set_defaults(run=module.run)
    return parser


def _advice(error: Exception) -> str:
    if not isinstance(error, torch.OutOfMemoryError):
        return ""
    return " Less of the GPU's memory is needed with --cpu-moe, and none with --device cpu."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if " ".join(words[:2]) in _COMMANDS:  # a command of two words
        words[:2] = [" ".join(words[:2])]
    args = _parser().parse_args(words)
    if hasattr(sys.stdout, "reconfigure"):  # an answer or a table may have what the locale lacks
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            status = args.run(args)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        note("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; Python would flush, and fail, again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:  # a bad file can make transformers and its helpers raise anything
        if args.verbose:
            print(plain(traceback.format_exc()), end="", file=sys.stderr)
        note(f"error: {reason(error)}{_advice(error)}")
        return 1
