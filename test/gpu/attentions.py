"""A random attention problem with its float64 result, for the emulator or a real GPU."""

import math
from contextlib import nullcontext

import torch
from attention_op_support import attention, is_near, stored_rows
from support import DTYPE_NAMES

from torchqkern import reference
from torchqkern.cli._check import relative_error


def tilings(gpu, dim, engine="mma"):
    """Those for heads of this padded size, from the most rows to the fewest."""
    return [plan for plan in gpu.attention_plans()[1] if (plan.engine, plan.dim) == (engine, dim)]


class Attention:
    def __init__(
        self,
        gpu,
        queries,
        keys,
        dim,
        dtype,
        formats=("f32", "f32"),
        value_dim=None,
        heads=(4, 2),
        batch=1,
        **options,
    ):
        self.gpu, self.formats, self.options = gpu, formats, options
        self.query = torch.randn(batch, heads[0], queries, dim).to(dtype)
        self.cache = [
            stored_rows(torch.randn(batch, heads[1], keys, size), format)
            for size, format in zip((dim, value_dim or dim), formats, strict=True)
        ]
        self.clean = self.cache

    def hide_and_poison(self, hidden):
        """Masks these keys, and makes them and their values NaN in any format."""
        self.options["mask"] = ~hidden
        self.cache = [rows.clone() for rows in self.clean]
        for rows in self.cache:
            rows[:, :, hidden] = 255 if rows.dtype == torch.uint8 else math.nan

    def run(self, plan=None):
        def op(*args, scale, softcap, causal, window):
            return self.gpu.attention(*args, scale, softcap, causal, window)

        with self.gpu.forcing(plan) if plan else nullcontext():
            return attention(self.query, *self.cache, self.formats, op=op, **self.options)

    def is_right(self, results):
        operands = self.query.double(), *self.clean, self.formats
        expected = attention(*operands, op=reference.attention, **self.options)
        return is_near(results, expected, rounded=True)


class Decoding:
    """One query for each sequence, over one long block each, as a recorded decode step has them."""

    def __init__(self, gpu, lengths, dim, dtype, rotation=0, heads=(2, 1), capacity=1024, window=0):
        self.gpu, self.lengths, batch = gpu, torch.tensor(lengths), len(lengths)
        table = torch.arange(batch)[:, None].expand(batch, 50 if window else 1)
        self.arguments = [
            torch.randn(batch, heads[0], dim).to(dtype),
            *torch.randn(2, batch, heads[1], capacity, dim).half(),
            *("f16", "f16", table, torch.arange(batch + 1), self.lengths, torch.randn(heads[0])),
            *(dim**-0.5, 0.0, window, None, None, rotation),
        ]

    def run(self, plan=None):
        with self.gpu.forcing(plan) if plan else nullcontext():
            return self.gpu.paged_attention(*self.arguments)

    def is_right(self, results):
        expected = reference.paged_attention(self.arguments[0].double(), *self.arguments[1:])
        return is_near(results, expected, rounded=True)


class Paged:
    """Scattered pages, which are NaN where no query may look."""

    def __init__(self, gpu, queries, lengths, dim, dtype, formats, page=16, heads=(2, 1), window=0):
        self.gpu, width = gpu, -(-max(lengths) // page)
        table = torch.randperm(len(lengths) * width).view(len(lengths), width)
        self.key_mask = torch.rand(len(lengths), width * page) > 0.2
        firsts = torch.tensor(lengths) - torch.tensor(queries) - (window or max(lengths))
        places = torch.arange(width * page)
        is_seen = (
            self.key_mask & (places < torch.tensor(lengths)[:, None]) & (places > firsts[:, None])
        )
        is_unseen = ~is_seen.view(-1, page)[table.flatten().argsort()]
        shape = table.numel(), heads[1], page, dim
        self.clean = [stored_rows(torch.randn(shape), format) for format in formats]
        self.pools = [pool.clone() for pool in self.clean]
        for pool in self.pools:
            pool.transpose(1, 2)[is_unseen] = 255 if pool.dtype == torch.uint8 else math.nan
        self.query = torch.randn(sum(queries), heads[0], dim).to(dtype)
        self.rest = [
            *(*formats, table, torch.tensor([0, *queries]).cumsum(0), torch.tensor(lengths)),
            *(torch.randn(heads[0]), dim**-0.5, 3.0, window, self.key_mask),
            torch.randn(self.query.shape[:2]),
        ]

    def run(self, plan=None):
        with self.gpu.forcing(plan) if plan else nullcontext():
            return self.gpu.paged_attention(self.query, *self.pools, *self.rest)

    def is_right(self, results):
        expected = reference.paged_attention(self.query.double(), *self.clean, *self.rest)
        return is_near(results, expected, rounded=True)


class Gradients(Attention):
    """Those of query, key, value and any sinks, for random ones of the output and the logsumexp."""

    def __init__(self, gpu, queries, keys, dim, dtype, **options):
        super().__init__(gpu, queries, keys, dim, dtype, (DTYPE_NAMES[dtype],) * 2, **options)
        shape = self.query.shape[:-1]
        self.grads = torch.randn(*shape, self.cache[1].shape[-1]).to(dtype), torch.randn(shape)

    def _gradients(self, *inputs):
        options = dict(self.options)
        leaves = [
            x.clone().requires_grad_()
            for x in (*inputs, options.pop("sinks", None))
            if x is not None
        ]
        sinks = leaves[3] if len(leaves) > 3 else None
        formats = (DTYPE_NAMES[inputs[0].dtype],) * 2
        results = attention(*leaves[:3], formats, sinks=sinks, **options)
        grads = [grad.to(result.dtype) for grad, result in zip(self.grads, results, strict=True)]
        return torch.autograd.grad(results, leaves, grads)

    def run(self, plan=None):
        with self.gpu.running():
            return self._gradients(self.query, *self.cache)

    def is_right(self, results):
        """Against the pass in FP32 tiles, which test_sdpa_gradients.py holds to float64."""
        expected = self._gradients(*(x.float() for x in (self.query, *self.clean)))
        bound = 2 * torch.finfo(self.query.dtype).eps
        return all(relative_error(*pair) < bound for pair in zip(results, expected, strict=True))
