"""Score a text as llama-perplexity does, with the KL divergence from a base model."""

import argparse
import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchqkern.cli import _models, _options
from torchqkern.cli._console import progress
from torchqkern.cli._engine import Engine, check_context, speed_up
from torchqkern.cli._options import integer
from torchqkern.cli._scores import Scores, exp_mean, mean
from torchqkern.cli._text import chunks_of, read_blocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", required=True, help="the text, or - for standard input")
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=integer(3),
        default=512,
        metavar="N",
        help="tokens in a chunk; its second half is scored (default: 512)",
    )
    parser.add_argument(
        "--chunks",
        type=integer(-1),
        default=-1,
        metavar="N",
        help="the most chunks to score (default: -1, all)",
    )
    parser.add_argument(
        "--kl-divergence-base",
        type=_options.name,
        metavar="MODEL",
        help="a model to compare with, named as for --model; it runs as stored, in --dtype",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    _options.add_model_options(parser)


def _check_same_tokens(tokenizer: Any, base: _models.Source, chunks: Tensor) -> None:
    ids = chunks.flatten().bincount().nonzero().flatten().tolist()
    pieces = (t.convert_ids_to_tokens(ids) for t in (tokenizer, _models.load_tokenizer(base)))
    for token, own, other in zip(ids, *pieces, strict=True):
        if own != other:
            raise ValueError(
                f"the base model must have the same vocabulary: token {token} is {own!r} in the "
                f"model, and {other!r} in {base}"
            )


def _predictions(engine: Engine, chunk: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """(the next tokens, the logits) of the chunk's second half, a batch at a time."""
    engine.clear(reserve=len(chunk), whole=len(chunk))
    first, end = len(chunk) // 2, 0
    for batch in engine.batches(chunk[:-1]):
        end += len(batch)
        scored = min(end - first, len(batch))
        logits = engine.forward(batch, keep=max(scored, 1))
        if scored > 0:
            yield chunk[end - scored + 1 : end + 1], logits


@torch.inference_mode()
def _score(engines: list[Engine], chunks: Tensor) -> Scores:
    scores = Scores()
    with progress("perplexity", len(chunks), "chunk") as bar:
        for chunk in chunks:
            for parts in zip(*(_predictions(engine, chunk) for engine in engines), strict=True):
                scores.add(parts[0][0], *(logits for _, logits in parts))
            bar.set_postfix_str(f"PPL {scores.perplexity_so_far():.4f}", refresh=False)
            bar.update()
    return scores


def _summary(scores: Scores, has_base: bool) -> dict[str, float]:
    estimates, tail = {"ppl": exp_mean(scores["loss"])}, {}
    if has_base:
        estimates["base_ppl"] = exp_mean(scores["base loss"])
        estimates["ppl_ratio"] = exp_mean(scores["loss"] - scores["base loss"])
        estimates["kl"], estimates["same_top"] = mean(scores["kl"]), mean(scores["same top"])
        quantiles = np.quantile(scores["kl"].numpy(), [0.5, 0.99, 1]).tolist()
        tail = dict(zip(("kl_median", "kl_p99", "kl_max"), quantiles, strict=True))
    summary: dict[str, float] = {}
    for name, (value, error) in estimates.items():
        summary |= {name: value, f"{name}_error": error}
    return summary | tail


_REPORT = """\
chunks: {chunks:,} of {ctx_size:,} tokens; tokens scored: {tokens:,}
PPL = {ppl:.4f} +/- {ppl_error:.5f}"""
_BASE_REPORT = """
base PPL = {base_ppl:.4f} +/- {base_ppl_error:.5f}
PPL / base PPL = {ppl_ratio:.5f} +/- {ppl_ratio_error:.5f}
KL divergence = {kl:.6f} +/- {kl_error:.6f}; median {kl_median:.6f}, 99% {kl_p99:.6f}, \
most {kl_max:.6f}
same top token = {same_top:.2%} +/- {same_top_error:.2%}"""


def run(args: argparse.Namespace) -> int:
    if args.chunks == 0:
        raise ValueError("--chunks must be at least 1, or -1 for all")
    source, rest = _models.source_of(args), read_blocks(args.file)
    blocks = chain([next(rest, "")], rest)  # so that a bad file does not wait for transformers
    base = _models.find(args.kl_divergence_base) if args.kl_divergence_base else None

    def start(
        source: _models.Source, format: str, type_k: str | None, type_v: str | None
    ) -> Engine:
        model = _models.load_model(source, format, args.dtype, device, args.cpu_moe)
        check_context(model, args.ctx_size, "--ctx-size")
        speed_up(model, args.optimize)
        engine = Engine(
            model, type_k, type_v, _options.pass_size(args.ubatch_size, args.batch_size)
        )
        engine.check_ids([int(chunks.max())])
        return engine

    with _models.transformers_ready(args.verbose, args.threads):
        tokenizer = _models.load_tokenizer(source)
        chunks = chunks_of(tokenizer, blocks, args)
        device = _models.device_for(source, args.device, args.n_gpu_layers)
        engines = [start(source, args.format, args.cache_type_k, args.cache_type_v)]
        if base is not None:
            _check_same_tokens(tokenizer, base, chunks)
            engines.append(start(base, _options.AS_STORED, None, None))
            if engines[0].vocabulary != engines[1].vocabulary:
                raise ValueError(
                    f"the base model must have the same vocabulary: {source} has "
                    f"{engines[0].vocabulary:,} tokens, and {base} {engines[1].vocabulary:,}"
                )
        scores = _score(engines, chunks)
    result = {"chunks": len(chunks), "ctx_size": args.ctx_size, "tokens": len(scores["loss"])}
    report = result | _summary(scores, base is not None)
    text = (_REPORT + _BASE_REPORT * (base is not None)).format(**report)
    print(json.dumps(report, indent=2) if args.json else text)
    return 0
