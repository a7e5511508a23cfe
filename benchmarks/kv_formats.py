"""Bytes per token and KL divergence of each KV format on a real model, with and without rotation.

Weights and activations are FP32, so the cache is the only source of error. Every position attends
to the cache's rounded keys and values, its own included, as in decoding.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import options
from benchmarks.model import DEFAULT_TEXT
from benchmarks.report import Report
from torchqkern._formats import KV, KV_DTYPES
from torchqkern.cli._scores import Scores
from torchqkern.cli._text import read_text
from torchqkern.hf import QuantCache

ROTATIONS: dict[str, bool | str] = {"KL": False, "keys": "keys", "values": "values", "both": True}


def predict(model: Any, ids: Tensor, cache: QuantCache) -> Tensor:
    return model(ids[None], cache=cache).logits[0]


def row_for(
    model: Any, windows: Tensor, exact: list[Tensor], formats: tuple[str, str]
) -> dict[str, object]:
    """The mean KL divergence from the logits `exact`, in nats, for each rotation that applies."""
    keys, values = (format not in KV_DTYPES for format in formats)
    allowed = {"KL": True, "keys": keys, "values": values, "both": keys and values}
    row: dict[str, object] = {"key": formats[0], "value": formats[1]}
    for column in filter(allowed.get, ROTATIONS):
        scores = Scores()
        for ids, base in zip(windows, exact, strict=True):
            cache = QuantCache(model.config, *formats, rotate=ROTATIONS[column])
            scores.add(ids.roll(-1), predict(model, ids, cache), base)
            row["bytes/token"] = cache.nbytes / len(ids)  # a first append reserves no spare room
        row[column] = scores["kl"].mean().item()
    return row


def pairing(text: str) -> tuple[str, str]:
    key, _, value = text.lower().partition("/")
    if not {key, value or key} <= set(KV):
        raise SystemExit(f"--formats takes FORMAT or KEY/VALUE, of {', '.join(KV)}; got {text!r}")
    return key, value or key


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=[*KV, "q8_0/q4_0"], metavar="KEY[/VALUE]")
    parser.add_argument("--tokens", type=options.positive, default=1024, help="in a window")
    parser.add_argument("--windows", type=options.positive, default=2)
    parser.add_argument("--text", help="a file to take the windows from")
    args = parser.parse_args(argv)
    pairings = [pairing(text) for text in args.formats]

    text = read_text(args.text) if args.text else DEFAULT_TEXT
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    needed = args.windows * args.tokens
    if len(ids) < needed:
        parser.error(f"--windows times --tokens is {needed}; the text has {len(ids)} tokens")
    windows = torch.tensor(ids[:needed]).view(args.windows, -1)

    with options.applied(args) as setting:
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, attn_implementation="torchqkern"
        )
        exact = [predict(model, ids, QuantCache(model.config, "f32", "f32")) for ids in windows]
        columns = {"key": "", "value": "", "bytes/token": ".0f"} | dict.fromkeys(ROTATIONS, ".6f")
        setting |= {"model": args.model, "windows": args.windows, "tokens": args.tokens}
        report = Report(setting, columns, args.json)
        for formats in pairings:
            report.add(row_for(model, windows, exact, formats))


if __name__ == "__main__":
    main()
