"""Quantizes one model to each format in turn, and measures how far its predictions move."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import options
from benchmarks.model import DEFAULT_TEXT
from benchmarks.report import Report
from torchqkern import _formats
from torchqkern.cli._scores import Scores
from torchqkern.hf import TorchqkernConfig
from torchqkern.nn._convert import parameter_bytes

FORMATS = [format for format in _formats.GGML if format in _formats.ENCODED]
FORMATS += ["fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp6_e2m3"]


def logits_of(model: Any, windows: torch.Tensor) -> list[torch.Tensor]:
    return [model(ids[None]).logits[0] for ids in windows]


def row_for(model: Any, windows: torch.Tensor, bases: list[torch.Tensor]) -> dict[str, float]:
    scores = Scores()
    for ids, logits, base in zip(windows, logits_of(model, windows), bases, strict=True):
        scores.add(ids.roll(-1), logits, base)  # the targets count for neither figure
    means = {"KL": scores["kl"].mean().item(), "same top": scores["same top"].mean().item()}
    return {"MB": parameter_bytes(model) / 1e6} | means


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", type=options.format_name, default=FORMATS)
    parser.add_argument("--tokens", type=options.positive, default=512, help="in a window")
    parser.add_argument("--windows", type=options.positive, default=2)
    args = parser.parse_args(argv)

    ids = AutoTokenizer.from_pretrained(args.model)(DEFAULT_TEXT).input_ids
    if len(ids) < (needed := args.windows * args.tokens):
        parser.error(f"--windows times --tokens is {needed}; the text has {len(ids)} tokens")
    windows = torch.tensor(ids[:needed]).view(args.windows, -1)
    load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.bfloat16)
    with options.applied(args) as setting:
        bases = logits_of(load(), windows)
        columns = {"format": "", "MB": ".0f", "KL": ".4f", "same top": ".1%"}
        report = Report(setting | {"model": args.model, "tokens": needed}, columns, args.json)
        for format in args.formats:
            config = TorchqkernConfig(format, head=format)
            report.add(
                {"format": format} | row_for(load(quantization_config=config), windows, bases)
            )


if __name__ == "__main__":
    main()
