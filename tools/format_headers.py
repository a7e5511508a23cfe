"""Writes the headers that tell C++ and CUDA what torchqkern/_formats describes."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "include"

# The package under another name and without its __init__, which needs torch; importing torchqkern
# would need the libraries that are yet to be built.
_package = sys.modules["_described"] = ModuleType("_described")
_package.__path__ = [str(ROOT / "torchqkern" / "_formats")]
_source = importlib.import_module("_described.source")

FPX_WIDTHS = sorted({_source.FORMATS[name].block_bits for name in _source.FPX})


def write() -> None:
    """Leaves alone a header that is up to date, and so all that was compiled from it."""
    for name, text in _source.headers().items():
        path = FOLDER / name
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")  # pytest's workers may build at once
            draft.write_text(text)
            draft.replace(path)
