"""Time prompts and decoding, as llama-bench and llama-batched-bench do."""

import argparse
import gc
import json
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from itertools import product
from typing import Any

import torch

from torchqkern._backends import cpu
from torchqkern._info import __version__
from torchqkern.cli import _devices, _models, _options, _results
from torchqkern.cli._console import markdown, mebibytes, progress
from torchqkern.cli._engine import Engine, check_context, speed_up
from torchqkern.cli._options import add_list, integer
from torchqkern.cli._sequences import Sequences
from torchqkern.nn._convert import formats_of, parameter_bytes

_MOST_TESTS = 100_000
_MOST_SEQUENCES = 4096
_STEPS_TO_RECORD = 2  # a cache's first token is a prompt, and its next step is recorded


@dataclass(frozen=True)
class Test:
    n_prompt: int
    n_gen: int
    n_depth: int
    n_parallel: int = 0  # 0 for one sequence in a cache of its own

    @property
    def context(self) -> int:
        return self.n_depth + self.n_prompt + self.n_gen


def _pair(text: str) -> tuple[int, int]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"must be two counts, such as 512,128; got {text!r}")
    prompt, generated = map(integer(0), text.split(","))
    return prompt, generated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Options for the model, -p, -n, -d and -npl take lists such as 1,2,4 and ranges such as "
        "1-8 or 64-512*2. Every combination is timed."
    )
    _options.add_model_options(parser, lists=True)
    for flags, text in {
        ("-p", "--n-prompt"): "tokens in a prompt test, or 0 for none (default: 512)",
        ("-n", "--n-gen"): "tokens in a decoding test, or 0 for none (default: 128)",
        ("-d", "--n-depth"): "tokens in the cache before a test (default: 0)",
    }.items():
        add_list(parser, *flags, type=integer(0), metavar="N", help=text)
    add_list(
        parser,
        "-npl",
        "--n-parallel",
        type=integer(1, _MOST_SEQUENCES),
        metavar="N",
        help="run each test on this many sequences at once, in a paged cache, and count all tokens",
    )
    parser.add_argument(
        "-pg",
        type=_pair,
        action="append",
        metavar="PP,TG",
        help="time a prompt and decoding as one",
    )
    parser.add_argument(
        "-r", "--repetitions", type=integer(1), default=5, metavar="N", help="(default: 5)"
    )
    parser.add_argument("--no-warmup", dest="warmup", action="store_false", help="start cold")
    parser.add_argument(
        "-o", "--output", choices=("md", "json"), default="md", help="(default: md)"
    )


def _tests(args: argparse.Namespace) -> list[Test]:
    sizes = [(n, 0) for n in args.n_prompt or [512]] + [(0, n) for n in args.n_gen or [128]]
    sizes = [size for size in sizes + (args.pg or []) if any(size)]
    if not sizes:
        raise ValueError("there is nothing to time: -p and -n are both 0")
    lists = [sizes, args.n_depth, args.format, args.dtype, args.cache_type_k, args.cache_type_v]
    lists += [args.device, args.n_gpu_layers, args.batch_size, args.ubatch_size, args.threads]
    count = math.prod(len(values) for values in (*lists, args.n_parallel) if values)
    if count > _MOST_TESTS:
        raise ValueError(f"the options make {count:,} tests, and at most {_MOST_TESTS:,} are run")
    kinds = product(args.n_parallel or [0], args.n_depth or [0], sizes)
    return [Test(pp, tg, depth, parallel) for parallel, depth, (pp, tg) in kinds]


def _seconds(engine: Engine, n_prompt: int, n_gen: int) -> float:
    """Random tokens, the logits of each pass's last position, and no sampling.

    As in llama-bench, the device is waited for after the prompt, and after each token.
    """
    prompt = engine.batches(torch.randint(engine.vocabulary, (n_prompt,)))
    steps = [(ids,) for ids in torch.randint(engine.vocabulary, (n_gen, 1))]
    device = engine.model.device
    _devices.wait(device)
    start = time.perf_counter()
    for passes in (prompt, *steps):
        for ids in passes:
            engine.forward(ids)
        _devices.wait(device)
    return time.perf_counter() - start


@torch.inference_mode()
def _samples(engine: Engine, test: Test, args: argparse.Namespace, bar: Any) -> list[float]:
    """Tokens a second, in each repetition."""
    torch.manual_seed(0)
    # A graph belongs to one cache, so each repetition's is recorded in a warm-up of its own.
    has_graph = getattr(engine.cache, "replay", None) is not None
    recording = _STEPS_TO_RECORD if args.warmup and test.n_gen and has_graph else 0
    context = test.context + recording
    if args.warmup:
        engine.clear(context, whole=context)
        _seconds(engine, test.n_prompt, min(test.n_gen, 1))
    engine.clear(context, whole=context)
    _seconds(engine, test.n_depth, 0)
    samples = []
    for _ in range(args.repetitions):
        repetition = engine.snapshot()
        if recording:
            _seconds(repetition, 0, recording)
        seconds = _seconds(repetition, test.n_prompt, test.n_gen)
        del repetition  # before the next copies the cache
        samples.append((test.n_prompt + test.n_gen) / seconds)
        bar.update()
    return samples


def _parallel_samples(
    engine: Engine, test: Test, args: argparse.Namespace, bar: Any
) -> list[float]:
    torch.manual_seed(0)
    sequences = Sequences(engine, test.n_parallel, test.context)
    sequences.seconds(0, test.n_depth, 0)
    if args.warmup:
        sequences.seconds(test.n_depth, test.n_prompt, min(test.n_gen, 1))
    samples = []
    for _ in range(args.repetitions):
        seconds = sequences.seconds(test.n_depth, test.n_prompt, test.n_gen)
        samples.append(test.n_parallel * (test.n_prompt + test.n_gen) / seconds)
        bar.update()
    return samples


def _formats(model: Any) -> str:
    """The quantized formats, from the one that holds most weights down; or else the dtype."""
    names = [name for name, _ in formats_of(model).most_common()]
    return "+".join(names) or _options.DTYPE_NAMES[model.dtype]


def _rows(
    args: argparse.Namespace, sources: list[_models.Source], tests: list[Test]
) -> Iterator[dict[str, Any]]:
    places = list(product(args.device or [None], args.n_gpu_layers or [None]))
    loads = [
        load
        for source in sources
        for load in product(
            [source],
            args.format or [_options.AS_STORED],
            args.dtype or [None],
            [_models.device_for(source, *place) for place in places],
        )
    ]
    batches = product(args.ubatch_size or [_options.UBATCH], args.batch_size or [None])
    ways = product(
        args.cache_type_k or [None],
        args.cache_type_v or [None],
        [_options.pass_size(*sizes) for sizes in batches],
        args.threads or [torch.get_num_threads()],
    )
    runs = list(product(ways, tests))
    with progress("bench", len(loads) * len(runs) * args.repetitions, "run") as bar:
        for source, format, dtype, device in loads:
            model = _models.load_model(source, format, dtype, device, args.cpu_moe)
            check_context(model, max(test.context for test in tests), "the longest test")
            about = {
                "build": f"torchqkern {__version__}, torch {torch.__version__}",
                "cpu_info": cpu.cpu_name(),
                "isa": cpu.cpu_isa(),
                "gpu_info": "" if device == _devices.CPU else _devices.name(device),
                "device": str(device),
                "cpu_moe": args.cpu_moe,
                "model_filename": str(source),
                "model_size": parameter_bytes(model),
                "model_n_params": sum(p.numel() for p in model.parameters()),
                "format": _formats(model) if format == _options.AS_STORED else format,
                "dtype": _options.DTYPE_NAMES[model.dtype],
                "optimize": speed_up(model, args.optimize),
            }
            for (type_k, type_v, ubatch, threads), test in runs:
                torch.set_num_threads(threads)
                engine = Engine(model, type_k, type_v, ubatch)
                samples = (_parallel_samples if test.n_parallel else _samples)(
                    engine, test, args, bar
                )
                yield about | {
                    "type_k": engine.type_k,
                    "type_v": engine.type_v,
                    "n_ubatch": ubatch,
                    "n_threads": threads,
                    **asdict(test),
                    "test_time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
                    "avg_ts": statistics.mean(samples),
                    "stddev_ts": statistics.stdev(samples) if len(samples) > 1 else 0.0,
                    "samples_ts": samples,
                }
            del model, engine  # before the next is loaded
            gc.collect()


def _table(rows: list[dict[str, Any]]) -> str:
    """Settings that all rows share, other than the model's and the threads, go below it."""
    always = ("model_filename", "format", "n_threads")
    values = {key: {str(row[key]) for row in rows} for key in _results.SETTINGS}
    shown = [key for key in values if key in always or len(values[key]) > 1]
    lines = [
        {_results.SETTINGS[key]: _results.setting(row, key) for key in shown}
        | {"size": mebibytes(row["model_size"]), "params": f"{row['model_n_params'] / 1e6:,.2f} M"}
        | {"test": _results.test_name(row), "t/s": _results.speed(row)}
        for row in rows
    ]
    first = rows[0]
    shared = ", ".join(f"{key} {first[key]}" for key in values if key not in shown)
    gpus = {row["gpu_info"]: None for row in rows if row["gpu_info"]}
    about = [first["build"], *gpus, f"{first['cpu_info']}, {first['isa']}", shared]
    return f"{markdown(lines)}\n\n{'; '.join(about)}"


def run(args: argparse.Namespace) -> int:
    sources = _models.sources(args.model or [], args.hf_repo, args.hf_file or [])
    tests, rows = _tests(args), []
    with _models.transformers_ready(args.verbose):
        try:
            for row in _rows(args, sources, tests):
                rows.append(row)
        finally:  # an error or Ctrl-C loses nothing that was measured
            if rows:
                print(json.dumps(rows, indent=2) if args.output == "json" else _table(rows))
    return 0
