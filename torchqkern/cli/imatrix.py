"""Measure on a text which inputs of each weight matter, for quantize --imatrix."""

import argparse
from dataclasses import replace
from itertools import chain
from pathlib import Path

from torchqkern._recipes.importance import Importance
from torchqkern.cli import _models, _options, _output
from torchqkern.cli._console import plain
from torchqkern.cli._engine import check_context
from torchqkern.cli._options import integer
from torchqkern.cli._text import chunks_of, read_blocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, name = parser.add_argument, _options.name
    add("-m", "--model", type=name, help="a GGUF file, a transformers folder or a hub name")
    add(
        "-hf", "--hf-repo", type=name, metavar="REPO[:QUANT]", help="a hub repository of GGUF files"
    )
    add("-hff", "--hf-file", type=name, metavar="FILE", help="a GGUF file in --hf-repo")
    add("-f", "--file", required=True, help="the text, or - for standard input")
    add("-o", "--output", type=name, default="imatrix.gguf", help="(default: imatrix.gguf)")
    add("-c", "--ctx-size", type=integer(1), default=512, metavar="N", help="tokens in a chunk")
    add("--chunks", type=integer(-1), default=-1, metavar="N", help="the most (default: -1, all)")
    add(
        "--keep-text",
        action="store_true",
        help="store the text's tokens too, with which quantize gives a better model",
    )
    add("-t", "--threads", **_options.threads_option())


def run(args: argparse.Namespace) -> int:
    if args.chunks == 0:
        raise ValueError("--chunks must be at least 1, or -1 for all")
    source, output = _models.source_of(args), _output.new_file(args.output)
    rest = read_blocks(args.file)
    blocks = chain([next(rest, "")], rest)  # so that a bad file does not wait for transformers
    with _models.transformers_ready(args.verbose, args.threads):
        chunks = chunks_of(_models.load_tokenizer(source), blocks, args)
        model = _models.load_on_demand(source, None)
        check_context(model, args.ctx_size, "--ctx-size")
        importance = replace(Importance.measure(model, chunks), source=Path(args.file).name)
    with _output.unwinding_when_terminated():
        importance.save(_output.new_file(args.output), keep_text=args.keep_text)
    counts = f"{len(importance.entries):,} tensors on {chunks.numel():,} tokens"
    print(plain(f"measured {counts}\nsaved in {output}"))
    return 0
