"""The memory of loading a GGUF model, and its speed in each of the ways to run it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import options
from benchmarks.first_use import check_steps, generate
from benchmarks.memory import ScratchMeter
from benchmarks.report import Report
from benchmarks.timing import Calls, race
from torchqkern.cli._engine import Engine
from torchqkern.hf import QuantCache, load_gguf
from torchqkern.nn._convert import parameter_bytes

# Takes (tokens in a pass, passes), from an empty cache. One of the two is 1.
Runner = Callable[[int, int], object]


@torch.inference_mode()
def _bench(model: Any, first: int, passes: int) -> None:
    """As `torchqkern bench` does."""
    engine = Engine(model, None, None, first)
    engine.clear(first + passes)
    for ids in torch.randint(engine.vocabulary, (passes, first)):
        engine.forward(ids)


@torch.inference_mode()
def _call(model: Any, is_ours: bool, first: int, passes: int) -> None:
    cache = QuantCache(model.config, "bf16", "bf16") if is_ours else None
    for ids in torch.randint(model.config.vocab_size, (passes, 1, first)):
        cache = model(ids, cache=cache, use_cache=True, logits_to_keep=1).cache


def _runners(model: Any, file: Path) -> dict[str, Runner]:
    return {
        "bench": partial(_bench, model),
        "generate": partial(generate, model),
        "generate, q8_0 cache": lambda *n: generate(model, *n, cache=QuantCache(model.config)),
        "calls, QuantCache": partial(_call, model, True),
        "calls, DynamicCache": partial(_call, model, False),
        "generate, optimize=False": partial(generate, load_gguf(file, optimize=False)),
    }


def load_measured(path: Path) -> tuple[Any, dict[str, str]]:
    """The model, with its weights and the peak memory of loading it, as shares of the file."""
    meter = ScratchMeter()
    model = load_gguf(path)
    sizes = {"weights": parameter_bytes(model), "peak while loading": meter.highest()}
    return model, {key: f"{n / path.stat().st_size:.2f} of the file" for key, n in sizes.items()}


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompt-tokens", type=options.positive, default=512)
    parser.add_argument("--decode-tokens", type=options.positive, default=128)
    options.add_race(parser, seconds=60.0)
    args = parser.parse_args(argv)

    phases = {"prompt": (args.prompt_tokens, 1), "decode": (1, args.decode_tokens)}
    with options.applied(args) as setting:
        model, sizes = load_measured(args.file)
        check_steps(model, partial(load_gguf, args.file))
        runners, columns = _runners(model, args.file), {"runner": "24"}
        rows: dict[str, dict[str, object]] = {name: {"runner": name} for name in runners}
        for phase, (first, passes) in phases.items():
            calls: dict[str, Calls] = {
                name: [partial(run, first, passes)] for name, run in runners.items()
            }
            timings = race(calls, args.seconds)
            for name, timing in timings.items():
                rows[name][f"{phase} tokens/s"] = first * passes / timing.seconds
                rows[name][f"{phase} spread"] = timing.spread
                rows[name][f"{phase} ratio"] = timings["bench"].seconds / timing.seconds
            columns |= {f"{phase} tokens/s": ".1f", f"{phase} spread": ".0%"}
            columns |= {f"{phase} ratio": ".2f"}
        report = Report(setting | {"file": args.file.name} | sizes, columns, args.json)
        for row in rows.values():
            report.add(row)


if __name__ == "__main__":
    main()
