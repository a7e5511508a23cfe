"""Times softcapped attention beside eager torch, torch's SDPA without a softcap, and ggml."""

import argparse
import itertools
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import options, product
from benchmarks.attention_case import LENGTHS, SOFTCAP, Case, Heads, eager
from benchmarks.ceilings import Ceilings
from benchmarks.ggml import Ggml
from benchmarks.report import Report
from benchmarks.timing import Calls
from torchqkern import _formats

MODELS = {"gemma2-9b": Heads(16, 8, 256), "gemma2-27b": Heads(32, 16, 128)}
TORCH_PEERS = ["eager", "sdpa"]


def torch_calls(peer: str, case: Case) -> Calls:
    """On keys and values in the queries' dtype, whatever the format of ours."""
    query = case.query
    if peer == "eager":
        attend = partial(eager, mask=case.mask.to(query.dtype), softcap=SOFTCAP)
    else:
        is_causal = query.shape[2] > 1
        attend = partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    calls = [partial(attend, query, *case.floats(query.dtype)) for _ in range(case.copies)]
    case.check(peer, calls[0](), SOFTCAP if peer == "eager" else None, product.PEER_TOLERANCE)
    return calls


def row_for(
    case: Case, args: argparse.Namespace, libraries: dict[str, Ggml], ceilings: Ceilings
) -> dict[str, object]:
    contenders = {product.OURS: case.ours()} | {p: torch_calls(p, case) for p in args.torch}
    _, heads, queries, dim = case.query.shape
    with ExitStack() as scope:
        for name, library in libraries.items():
            caches = [case.stored()] * case.copies
            calls = library.attentions(scope, case.query[0], caches, case.cache.key_format, SOFTCAP)
            result = calls[0].result((1, queries, heads, dim)).transpose(1, 2)
            case.check(name, result, SOFTCAP, product.PEER_TOLERANCE)
            contenders[name] = calls
        work = case.cache.nbytes, case.multiply_adds
        return product.measure(contenders, ceilings, args.seconds, "float", *work)


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--phases", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--formats", nargs="+", choices=_formats.KV, default=["f16", "q8_0"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--torch", nargs="*", choices=TORCH_PEERS, default=TORCH_PEERS)
    options.add_libraries(parser)
    options.add_race(parser, seconds=1.0)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        libraries, ceilings = options.libraries(args), Ceilings(args.isa)
        columns = {"model": "", "phase": "", "format": ""}
        columns |= product.columns([*args.torch, *libraries])
        report = Report(setting | {"dtype": args.dtype}, columns, args.json)
        for model, phase, format in itertools.product(args.models, args.phases, args.formats):
            case = Case(MODELS[model], phase, format, getattr(torch, args.dtype))
            row = row_for(case, args, libraries, ceilings)
            report.add({"model": model, "phase": phase, "format": format} | row)


if __name__ == "__main__":
    main()
