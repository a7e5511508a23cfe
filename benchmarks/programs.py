"""Runs the programs that a benchmark of whole models races."""

import argparse
import shutil
import subprocess
from pathlib import Path


def output(*words: object) -> str:
    command = list(map(str, words))
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def llama_bench(text: str) -> str:
    """An option's type."""
    if (path := shutil.which(Path(text).expanduser())) is None:
        raise argparse.ArgumentTypeError(f"must be the program llama-bench, got {text!r}")
    return str(Path(path).absolute())
