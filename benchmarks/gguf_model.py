"""The memory of loading a GGUF model, and its speed with other caches and layers."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import options
from benchmarks.memory import ScratchMeter
from benchmarks.model import DEFAULT_TEXT
from benchmarks.report import Report
from benchmarks.timing import Calls, check, race
from torchqkern.hf import QuantCache, load_gguf, load_gguf_tokenizer
from torchqkern.nn._convert import parameter_bytes

# Takes a sequence in passes, from an empty cache, and gives the last logits.
Runner = Callable[[list[list[int]]], Tensor]

TOLERANCE = 0.15  # they round activations differently, which can change a token's experts


def torch_runner(model: Any, cache_type: str | None) -> Runner:
    """With no type, on transformers' default cache."""

    @torch.inference_mode()
    def run(passes: list[list[int]]) -> Tensor:
        cache = QuantCache(model.config, cache_type, cache_type) if cache_type else None
        for ids in passes:
            output = model(torch.tensor([ids]), cache=cache, use_cache=True, logits_to_keep=1)
            cache = output.cache
        return output.logits[0, -1]

    return run


def load_measured(path: Path) -> tuple[Any, dict[str, str]]:
    """The model, with its weights and the peak memory of loading it, as shares of the file."""
    meter = ScratchMeter()
    model = load_gguf(path)
    sizes = {"weights": parameter_bytes(model), "peak while loading": meter.highest()}
    return model, {key: f"{n / path.stat().st_size:.2f} of the file" for key, n in sizes.items()}


def rows_for(
    runners: dict[str, Runner], ids: list[int], args: argparse.Namespace
) -> list[dict[str, object]]:
    rows: dict[str, dict[str, object]] = {name: {"runner": name} for name in runners}
    prompt, decode = [ids[: args.prompt_tokens]], [[token] for token in ids[: args.decode_tokens]]
    for phase, passes in {"prompt": prompt, "decode": decode}.items():
        logits = {name: run(passes).float() for name, run in runners.items()}
        for name, result in logits.items():
            check(name, result, logits["bf16 cache"], TOLERANCE)
        contenders: dict[str, Calls] = {n: [partial(run, passes)] for n, run in runners.items()}
        timings = race(contenders, args.seconds)
        for name, timing in timings.items():
            rows[name][f"{phase} tokens/s"] = sum(map(len, passes)) / timing.seconds
            rows[name][f"{phase} spread"] = timing.spread
            rows[name][f"{phase} ratio"] = timings["bf16 cache"].seconds / timing.seconds
    return list(rows.values())


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompt-tokens", type=options.positive, default=512)
    parser.add_argument("--decode-tokens", type=options.positive, default=128)
    options.add_race(parser, seconds=20.0)
    args = parser.parse_args(argv)

    context = max(args.prompt_tokens, args.decode_tokens)
    with options.applied(args) as setting:
        model, sizes = load_measured(args.file)
        runners = {
            "bf16 cache": torch_runner(model, "bf16"),
            "q8_0 cache": torch_runner(model, "q8_0"),
            "DynamicCache": torch_runner(model, None),
            "optimize=False": torch_runner(load_gguf(args.file, optimize=False), None),
        }
        ids = load_gguf_tokenizer(args.file)(DEFAULT_TEXT).input_ids
        if len(ids) < context:
            parser.error(f"the text has {len(ids)} tokens, and {context} are needed")
        columns = {"runner": "14"}
        for phase in ("prompt", "decode"):
            columns |= {f"{phase} tokens/s": ".1f", f"{phase} spread": ".0%"}
            columns |= {f"{phase} ratio": ".2f"}
        report = Report(setting | {"file": args.file.name} | sizes, columns, args.json)
        for row in rows_for(runners, ids, args):
            report.add(row)


if __name__ == "__main__":
    main()
