"""Runs the programs that a benchmark of whole models races."""

import argparse
import os
import shutil
import subprocess
from pathlib import Path


def output(*words: object) -> str:
    """With OpenMP's own way to wait: asked to sleep, ggml would at each of its barriers."""
    command = list(map(str, words))
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def llama_bench(text: str) -> str:
    """An option's type."""
    if (path := shutil.which(Path(text).expanduser())) is None:
        raise argparse.ArgumentTypeError(f"must be the program llama-bench, got {text!r}")
    return str(Path(path).absolute())
