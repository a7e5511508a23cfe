"""Show the build, the back ends and the formats."""

import argparse
import json
from typing import Any

from torchqkern._info import info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _print_tree(tree: dict[str, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict):
            print(f"{indent}{key}:")
            _print_tree(value, indent + "  ")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(f"{indent}{key}: {text}")


def run(args: argparse.Namespace) -> int:
    if args.json:
        print(json.dumps(info(), indent=2))
    else:
        _print_tree(info())
    return 0
