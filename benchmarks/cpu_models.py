"""Whole GGUF models on the CPU, beside the llama-bench of llama.cpp and of ik_llama.cpp."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import options, programs
from benchmarks.first_use import check_steps
from benchmarks.random_models import SHAPES, write
from benchmarks.report import Report
from torchqkern.cli._options import integer
from torchqkern.hf import load_gguf

# A peer counts with the fastest of its modes. `-rtr` repacks the weights as they load.
MODES = {"ggml": ["-fa 1", "-fa 0"], "ik": ["-rtr 1 -fa 1", "-rtr 0 -fa 1", "-rtr 1 -fa 0"]}
FAR_BEHIND = 0.85  # of its program's best mode; such a mode sits out the later rounds

Contender = tuple[str, str]  # a program and its mode
OURS = "ours", "bench"


@dataclass(frozen=True)
class Test:
    prompt: int = 0
    generated: int = 0
    depth: int = 0

    @property
    def phase(self) -> str:
        return "prompt" if self.prompt else "decode"


def _rates(contender: Contender, file: Path, test: Test, args: argparse.Namespace) -> list[float]:
    """Tokens a second, from a new process."""
    (program, mode), repetitions = contender, args.repetitions
    sizes: list[object] = ["-p", test.prompt, "-n", test.generated]
    if test.depth and program == "ik":  # which has no -d, and fills its cache for each repetition
        sizes, repetitions = ["-p", 0, "-n", 0, "-gp", f"{test.depth},{test.generated}"], 1
    elif test.depth:
        sizes += ["-d", test.depth]
    cold = int(program == "ik" and test.prompt > 0)  # it warms up with one token, not the prompt
    start = [sys.executable, "-m", "torchqkern", "bench", "--device", "cpu"]
    start = start if contender == OURS else [getattr(args, program), *mode.split()]
    shared = "-m", file, "-t", args.threads, "-r", cold + repetitions, "-o", "json"
    (row,) = json.loads(programs.output(*start, *shared, *sizes))
    return row["samples_ts"][cold:]  # type: ignore[no-any-return]


def _race(file: Path, test: Test, args: argparse.Namespace) -> dict[Contender, list[float]]:
    peers = [(peer, mode) for peer, modes in MODES.items() if getattr(args, peer) for mode in modes]
    samples: dict[Contender, list[float]] = defaultdict(list)
    for _ in range(args.deep_rounds if test.depth else args.rounds):
        for contender in (OURS, *peers):
            samples[contender] += _rates(contender, file, test, args)
        best = {peer: _best(samples, peer) for peer, _ in peers}
        peers = [each for each in peers if median(samples[each]) >= FAR_BEHIND * best[each[0]]]
    return samples


def _best(samples: dict[Contender, list[float]], peer: str) -> float:
    return max(median(rates) for (program, _), rates in samples.items() if program == peer)


def _rows(file: Path, args: argparse.Namespace) -> Iterator[dict[str, object]]:
    check_steps(load_gguf(file), partial(load_gguf, file))
    tests = [Test(prompt=args.n_prompt)] * (args.n_prompt > 0)
    for test in tests + [Test(generated=args.n_gen, depth=depth) for depth in args.depths]:
        samples = _race(file, test, args)
        ours = median(samples[OURS])
        row: dict[str, object] = {"model": file.stem, "phase": test.phase, "depth": test.depth}
        row |= {"tokens/s": ours, "samples": {" ".join(key): v for key, v in samples.items()}}
        for peer in filter(vars(args).get, MODES):
            row |= {peer: _best(samples, peer), f"vs {peer}": ours / _best(samples, peer)}
        yield row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help=f"a GGUF file, or one of {', '.join(SHAPES)}"
    )
    parser.add_argument("--llama-bench", dest="ggml", type=programs.llama_bench, metavar="PATH")
    parser.add_argument("--ik-bench", dest="ik", type=programs.llama_bench, metavar="PATH")
    parser.add_argument("--n-prompt", type=integer(0), default=512)
    parser.add_argument("--n-gen", type=options.positive, default=128)
    parser.add_argument("--depths", nargs="*", type=integer(0), default=[0, 4096])
    parser.add_argument("--rounds", type=options.positive, default=3)
    parser.add_argument("--deep-rounds", type=options.positive, default=1, help="past depth 0")
    parser.add_argument("--repetitions", type=options.positive, default=2, help="in each round")
    options.add_threads_and_json(parser)
    args = parser.parse_args(argv)
    if missing := [name for name in args.models if name not in SHAPES and not Path(name).is_file()]:
        parser.error(f"{missing[0]} is neither a file nor one of {', '.join(SHAPES)}")

    columns = {"model": "22", "phase": "", "depth": "d", "tokens/s": ".1f"}
    for peer in MODES:
        columns |= {peer: ".1f", f"vs {peer}": ".2f"}
    setting = options.setting(args.threads)
    report = Report(setting, columns, args.json)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{name}.gguf") if name in SHAPES else Path(name)
            if name in SHAPES:
                write(SHAPES[name], file)
            for row in _rows(file, args):
                report.add(row)


if __name__ == "__main__":
    main()
