"""Times softcapped attention on a GPU beside eager and flex_attention, on Gemma 2's heads."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchqkern as tq
from benchmarks import cuda_timing
from benchmarks.attention_case import CHECKED_QUERIES, LENGTHS, SOFTCAP, Heads, eager
from benchmarks.cuda_timing import DTYPES, ROUNDS, Graph
from benchmarks.report import Report
from benchmarks.timing import Calls, check
from torchqkern._backends import cuda
from torchqkern._formats import KV

MODELS = {"9B": Heads(16, 8, 256), "27B": Heads(32, 16, 128)}
COLUMNS = {"model": "", "phase": "", "keys": "", "values": "", "plan": "", "us": ".1f"}
COLUMNS |= dict.fromkeys(["vs eager", "vs flex", "over 16-bit"], ".2f")
COLUMNS |= {"of ceiling": ".0%", "spread": ".0%"}


class Case:
    """At prefill every position is a query, and at decode the last."""

    def __init__(self, heads: Heads, phase: str, batch: int, dtype: torch.dtype) -> None:
        self.heads, self.phase, length = heads, phase, LENGTHS[phase]
        queries = length if phase == "prefill" else 1
        randn = partial(torch.randn, device="cuda", dtype=dtype)
        self.query = randn(batch, heads.query, queries, heads.dim)
        self.rows = randn(2, batch, heads.kv, length, heads.dim)
        self.mask = self.query.new_full((queries, length), -torch.inf).triu_(length - queries + 1)
        self.flop = 4 * batch * heads.query * heads.dim * int(self.mask.isfinite().sum())

    def checked(self, name: str, calls: Calls, key: Tensor, value: Tensor) -> Graph:
        graph, last = Graph(calls), slice(-CHECKED_QUERIES, None)
        expected = eager(self.query[:, :, last].float(), key, value, self.mask[last], SOFTCAP)
        check(name, torch.as_tensor(graph.result)[:, :, last], expected, 2e-2)
        return graph

    def copies(self, nbytes: int) -> int:
        return 4 if self.phase == "prefill" else cuda_timing.copies_for(nbytes)

    def ours(self, key_format: str, value_format: str) -> tuple[Graph, int]:
        """With the bytes of its cache."""
        shape = len(self.query), self.heads.kv, self.heads.dim
        cache = tq.KVCache(*shape, key_format, value_format, rotate=False, device=self.query.device)
        cache.append(*self.rows)
        caches = [copy.deepcopy(cache) for _ in range(self.copies(cache.nbytes))]
        options = {"is_causal": self.phase == "prefill", "enable_gqa": True, "softcap": SOFTCAP}
        attend: Callable[..., Tensor] = tq.scaled_dot_product_attention
        calls = [partial(attend, self.query, each.keys, each.values, **options) for each in caches]
        floats = (
            x.dequantize(torch.float32) if isinstance(x, tq.QuantTensor) else x.float()
            for x in (cache.keys, cache.values)
        )
        return self.checked(f"{key_format}/{value_format}", calls, *floats), cache.nbytes

    def peer(self, name: str, attend: Callable[[Tensor, Tensor, Tensor], object]) -> Graph:
        calls = [
            partial(attend, self.query, *self.rows.clone())
            for _ in range(self.copies(self.rows.nbytes))
        ]
        return self.checked(name, calls, *self.rows.float())

    def peers(self) -> dict[str, Graph]:
        length, blocks = LENGTHS[self.phase], None
        if self.phase == "prefill":
            blocks = create_block_mask(
                lambda b, h, q, k: q >= k, None, None, length, length, self.query.device
            )

        def cap(score: Tensor, *indices: Tensor) -> Tensor:
            return SOFTCAP * torch.tanh(score / SOFTCAP)

        flex = partial(
            torch.compile(flex_attention, dynamic=False),
            score_mod=cap,
            block_mask=blocks,
            enable_gqa=True,
        )
        return {
            "eager": self.peer("eager", partial(eager, mask=self.mask, softcap=SOFTCAP)),
            "flex": self.peer("flex", flex),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--phases", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=KV,
        default=["bf16", "q8_0", "q4_0"],
        help="every pairing of these is timed",
    )
    parser.add_argument("--dtype", choices=["f16", "bf16"], default="bf16")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    ceilings = cuda_timing.Ceilings.measure()
    setting = cuda_timing.setting(options.dtype) | ceilings.setting() | {"batch": options.batch}
    report = Report(setting, COLUMNS, options.json)

    for model, phase in product(options.models, options.phases):
        case = Case(MODELS[model], phase, options.batch, DTYPES[options.dtype])
        peers = case.peers() | {"16-bit": case.ours(options.dtype, options.dtype)[0]}
        for keys, values in product(options.formats, repeat=2):
            graph, nbytes = case.ours(keys, values)
            plan, _ = cuda.hooks().attention_plans()
            times = cuda_timing.race(peers | {"ours": graph}, ROUNDS)
            seconds = times["ours"].seconds
            report.add(
                {"model": model, "phase": phase, "keys": keys, "values": values, "plan": str(plan)}
                | {f"vs {name}": times[name].seconds / seconds for name in ("eager", "flex")}
                | {"us": 1e6 * seconds, "over 16-bit": seconds / times["16-bit"].seconds}
                | {"of ceiling": ceilings.floor(nbytes, case.flop) / seconds}
                | {"spread": max(time.spread for time in times.values())}
            )
            torch.cuda.empty_cache()  # each graph has a memory pool of its own


if __name__ == "__main__":
    main()
