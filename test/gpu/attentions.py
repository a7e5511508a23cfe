"""A random attention problem with its float64 result, for the emulator or a real GPU."""

import math
from contextlib import nullcontext

import torch
from attention_op_support import attention, is_near, stored_rows

from torchqkern import reference


def tilings(gpu, dim):
    """The tensor-core kernels for heads of this padded size, from the most rows to the fewest."""
    return [plan for plan in gpu.attention_plans()[1] if plan.dim == dim]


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
