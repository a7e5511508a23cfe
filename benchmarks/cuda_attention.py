"""Times softcapped attention on a GPU beside flex_attention, and torch's SDPA with no cap."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchqkern as tq
from benchmarks import cuda_timing
from benchmarks.attention_case import CHECKED_QUERIES, SOFTCAP, Heads, eager
from benchmarks.cuda_timing import DTYPES, ROUNDS, Graph
from benchmarks.report import Report
from benchmarks.timing import check
from torchqkern._backends import cuda
from torchqkern._formats import KV

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Work(NamedTuple):
    phase: str  # at decode the last position is the one query, and otherwise all are
    length: int
    batch: int = 1


HEADS = {"128": Heads(32, 8, 128), "256": Heads(16, 8, 256)}
WORKS = {
    f"{work.phase}-{work.length}" + f"x{work.batch}" * (work.batch > 1): work
    for work in [
        *(Work("prefill", length) for length in (2048, 8192)),
        *(Work("decode", length) for length in (512, 8192, 65536)),
        Work("decode", 8192, 16),
        Work("train", 4096),
    ]
}
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
PEERS = [*BACKENDS, "flex"]
COLUMNS = {"heads": "", "work": "14", "cache": "", "plan": "18", "us": ".1f"}
COLUMNS |= {f"vs {name}": ".2f" for name in (*PEERS, "16-bit")}
COLUMNS |= {"of ceiling": ".0%", "spread": ".0%"}


class Case:
    def __init__(self, heads: Heads, work: Work, dtype: torch.dtype) -> None:
        self.heads, self.work, self.is_causal = heads, work, work.phase != "decode"
        queries = work.length if self.is_causal else 1
        randn = partial(torch.randn, device="cuda", dtype=dtype)
        self.query = randn(work.batch, heads.query, queries, heads.dim)
        self.rows = randn(2, work.batch, heads.kv, work.length, heads.dim)
        pairs = queries * work.length - queries * (queries - 1) // 2
        products = 7 if work.phase == "train" else 2
        self.flop = 2 * products * work.batch * heads.query * heads.dim * pairs

    def _call(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The output or, in training, the query's gradient for a fixed one of the output."""
        if self.work.phase != "train":
            return attend(query, key, value)
        leaves = [x.detach().requires_grad_() for x in (query, key, value)]
        return torch.autograd.grad(attend(*leaves), leaves, query)[0]

    def _graph(
        self, name: str, attend: Attend, rows: list[tuple[Tensor, Tensor]], softcap: float | None
    ) -> Graph:
        """Over copies of (key, value), with its result checked."""
        graph = Graph([partial(self._call, attend, self.query, *pair) for pair in rows])
        query, length = self.query[:, :, -CHECKED_QUERIES:].float(), self.work.length
        mask = query.new_full((query.shape[2], length), -torch.inf).triu_(
            length - query.shape[2] + 1
        )
        floats = (x.dequantize() if isinstance(x, tq.QuantTensor) else x for x in rows[0])
        exact = partial(eager, mask=mask, softcap=softcap)
        expected = self._call(exact, query, *(x.float() for x in floats))
        check(name, torch.as_tensor(graph.result)[:, :, -CHECKED_QUERIES:], expected, 2e-2)
        return graph

    def _copies(self, nbytes: int) -> range:
        return range(2 if self.is_causal else cuda_timing.copies_for(nbytes))

    def ours(self, format: str) -> tuple[Graph, int]:
        """With the bytes of its cache."""
        shape = self.work.batch, self.heads.kv, self.heads.dim
        cache = tq.KVCache(*shape, format, format, rotate=False, device=self.query.device)
        cache.append(*self.rows)
        caches = [copy.deepcopy(cache) for _ in self._copies(cache.nbytes)]
        attend = partial(
            tq.scaled_dot_product_attention,
            is_causal=self.is_causal,
            enable_gqa=True,
            softcap=SOFTCAP,
        )
        rows = [(each.keys, each.values) for each in caches]
        return self._graph(format, attend, rows, SOFTCAP), cache.nbytes

    def peer(self, name: str) -> Graph:
        rows = [
            (self.rows[0].clone(), self.rows[1].clone()) for _ in self._copies(self.rows.nbytes)
        ]
        if name in BACKENDS:
            sdpa = partial(
                F.scaled_dot_product_attention, is_causal=self.is_causal, enable_gqa=True
            )
            with sdpa_kernel(BACKENDS[name]):
                return self._graph(name, sdpa, rows, None)
        length, blocks = self.work.length, None
        if self.is_causal:
            blocks = create_block_mask(
                lambda b, h, q, k: q >= k, None, None, length, length, self.query.device
            )

        def cap(score: Tensor, *indices: Tensor) -> Tensor:
            return SOFTCAP * torch.tanh(score / SOFTCAP)

        torch.compiler.reset()  # or its limit on recompiling would leave later shapes in eager
        flex = torch.compile(flex_attention, dynamic=False)
        attend = partial(flex, score_mod=cap, block_mask=blocks, enable_gqa=True)
        return self._graph(name, attend, rows, SOFTCAP)  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--formats", nargs="*", choices=KV, default=["q8_0", "q4_0"])
    parser.add_argument("--dtype", choices=["f16", "bf16"], default="bf16")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    ceilings = cuda_timing.Ceilings.measure()
    report = Report(cuda_timing.setting(options.dtype) | ceilings.setting(), COLUMNS, options.json)

    for heads, work in product(options.heads, options.works):
        case = Case(HEADS[heads], WORKS[work], DTYPES[options.dtype])
        peers = {"16-bit": case.ours(options.dtype)[0]}
        for name in options.peers:
            try:
                peers[name] = case.peer(name)
            except RuntimeError as error:
                if "No available kernel" not in str(error):
                    raise
                print(f"{name} does not take {work} at heads of {heads}")
        for format in [options.dtype, *options.formats * (case.work.phase != "train")]:
            graph, nbytes = case.ours(format)
            plan, _ = cuda.hooks().attention_plans()
            times = cuda_timing.race(peers | {"ours": graph}, ROUNDS)
            seconds = times["ours"].seconds
            report.add(
                {
                    "heads": heads,
                    "work": work,
                    "cache": format,
                    "plan": str(plan),
                    "us": 1e6 * seconds,
                }
                | {f"vs {name}": times[name].seconds / seconds for name in peers}
                | {"of ceiling": ceilings.floor(nbytes, case.flop) / seconds}
                | {"spread": max(time.spread for time in times.values())}
            )
            torch.cuda.empty_cache()  # each graph has a memory pool of its own


if __name__ == "__main__":
    main()
