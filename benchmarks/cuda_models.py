"""Whole models beside llama-bench, on files of random weights in real shapes."""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

import torchqkern as tq
from benchmarks import programs
from benchmarks.options import add_threads_and_json, positive
from benchmarks.random_models import SHAPES, write
from benchmarks.report import Report
from torchqkern.cli import _devices
from torchqkern.cli._results import test_name

PEER = "llama.cpp"
MODELS = ["llama-8b", "gemma2-9b", "qwen3-30b-a3b-12-layers", "qwen3-1.7b"]
UBATCH = 2048
# The project's goals on an H100 or H200: multiples of the peer's speed, and upper limits.
BENCH_TARGET, GENERATE_TARGET = 1.5, 1.0
PROMPT_TARGETS = {"llama-8b": 2.0, "gemma2-9b": 2.0}
MOST_FIRST_SECONDS, MOST_MEMORY = 2.0, 1.15

Samples = dict[tuple[str, str], list[float]]  # by contender and test
Row = dict[str, object]


def _commands(file: Path, args: argparse.Namespace) -> dict[str, list[object]]:
    """Those whose output is llama-bench's JSON."""
    shared = ["-m", file, "-p", ",".join(map(str, args.prompts)), "-n", args.n_gen, "-ub", UBATCH]
    shared += ["-t", args.threads, "-r", args.repetitions, "-o", "json"]
    ours = [sys.executable, "-m", "torchqkern", "bench", "--device", args.device]
    commands = {"bench": [*ours, *shared]}
    if args.llama_bench:  # a build without the device refuses its name
        place = f"CUDA{args.device.index} -ngl 99" if args.device.type == "cuda" else "none -ngl 0"
        commands[PEER] = [args.llama_bench, "-fa", 1, "-dev", *place.split(), *shared]
    return commands


def _race(file: Path, args: argparse.Namespace) -> Samples:
    """Each round starts each contender as a new process, which has the device to itself."""
    first_use = [sys.executable, "-m", "benchmarks.first_use", file, "--device", args.device]
    first_use += ["--threads", args.threads, "--n-gen", args.n_gen]
    first_use += ["--longest-prompt", max(args.prompts), "--repetitions", args.repetitions]
    samples: Samples = defaultdict(list)
    for _ in range(args.rounds):
        figures = json.loads(programs.output(*first_use))
        samples["generate", f"tg{args.n_gen}"] += figures.pop("rates")
        for name, value in figures.items():
            samples["generate", name].append(value)
        for name, command in _commands(file, args).items():
            for row in json.loads(programs.output(*command)):
                samples[name, test_name(row)] += row["samples_ts"]
    return samples


def _verdict(figure: float, sign: str, target: float) -> Row:
    is_met = figure >= target if sign == ">=" else figure <= target
    return {"target": f"{sign} {target:g}", "met": "yes" if is_met else "NO"}


def _speed(samples: Samples, runner: str, test: str, target: float | None) -> Row:
    ours = statistics.median(samples[runner, test])
    row: Row = {"what": f"{runner}, {test}", "tokens/s": ours, "samples": samples[runner, test]}
    if theirs := samples.get((PEER, test)):
        ratio = ours / statistics.median(theirs)
        row |= {PEER: statistics.median(theirs), f"{PEER} samples": theirs, "figure": ratio}
        row |= {} if target is None else _verdict(ratio, ">=", target)
    return row


def _rows(
    model: str, samples: Samples, least_bytes: int, args: argparse.Namespace
) -> Iterator[Row]:
    yield _speed(samples, "bench", f"tg{args.n_gen}", BENCH_TARGET)
    yield _speed(samples, "generate", f"tg{args.n_gen}", GENERATE_TARGET)
    for tokens in args.prompts:
        yield _speed(samples, "bench", f"pp{tokens}", PROMPT_TARGETS.get(model))
    for name in ("first token", "first graph"):
        seconds = statistics.median(samples["generate", name])
        yield {"what": f"{name}, s", "figure": seconds} | _verdict(
            seconds, "<=", MOST_FIRST_SECONDS
        )
    share = max(samples["generate", "peak bytes"]) / least_bytes
    yield {"what": "peak over file and cache", "figure": share} | _verdict(share, "<=", MOST_MEMORY)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-bench", type=programs.llama_bench, metavar="PATH", help="without it, no ratios"
    )
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=MODELS)
    parser.add_argument("--device", type=_devices.parse, default="cuda", help="cuda:N, or cpu")
    parser.add_argument("--prompts", nargs="+", type=positive, default=[512, 4096])
    parser.add_argument("--n-gen", type=positive, default=128)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--repetitions", type=positive, default=3, help="in each round")
    add_threads_and_json(parser)
    args = parser.parse_args(argv)
    if args.device.type == "mps":
        parser.error("--device must be a CUDA GPU or the CPU")

    setting = {"device": _devices.name(args.device), "threads": args.threads}
    setting |= {"torchqkern": tq.__version__, "torch": torch.__version__}
    setting |= {PEER: args.llama_bench or "not run, since --llama-bench is not given"}
    columns = {"model": "23", "what": "24", "tokens/s": ",.0f", PEER: ",.0f", "figure": ".2f"}
    report = Report(setting, columns | {"target": "", "met": ""}, args.json)
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            write(SHAPES[model], file := Path(folder, f"{model}.gguf"))
            cache_bytes = SHAPES[model].cache_bytes(max(args.prompts) + args.n_gen)
            for row in _rows(model, _race(file, args), file.stat().st_size + cache_bytes, args):
                report.add({"model": model, **row})


if __name__ == "__main__":
    main()
