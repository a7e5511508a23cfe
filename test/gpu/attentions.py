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
