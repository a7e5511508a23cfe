"""Inputs for the attention ops, and their result in float64."""

import pytest
import torch
from support import random_canonical

from torchqkern import reference
from torchqkern._formats import KV_DTYPES
from torchqkern.cli._check import BF16_ATTENTION_SLACK, error_bound

ops = torch.ops.torchqkern

BOUNDS = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 5e-3}

# With two query heads for a KV head, the first takes the decode kernel and the second prefill's.
both_kernels = pytest.mark.parametrize("queries", [2, 37], ids=["decode", "prefill"])


def random_rows(format, *shape):
    """Stored rows; the quantized ones are random bits, so that every code occurs."""
    if format in KV_DTYPES:
        return torch.randn(shape).to(KV_DTYPES[format])
    return random_canonical(format, *shape)[0]


def stored_rows(rows, format):
    if format in KV_DTYPES:
        return rows.to(KV_DTYPES[format])
    return ops.quantize(rows, format)[0]


def attention(
    query, key, value, formats=("f32", "f32"), mask=None, sinks=None, op=ops.attention, **options
):
    defaults = {"scale": query.shape[-1] ** -0.5, "softcap": 0, "causal": "none", "window": 0}
    return op(query, key, value, *formats, mask, sinks, **defaults | options)


def is_near(results, expected, rounded=False):
    """Each row of the output in L2, and the logsumexp. `rounded`: see Backend.rounds_attention."""
    (output, logsumexp), dtype = results, results[0].dtype
    bound, tolerance = BOUNDS[dtype], 1e-2 if dtype == torch.bfloat16 else 1e-5
    if rounded and dtype != torch.float32:
        bound = error_bound(dtype, "float") * BF16_ATTENTION_SLACK
        tolerance = 2 * bound
    sizes = expected[0].norm(dim=-1)
    allowed = bound * (sizes + sizes.mean() * (sizes > 0))
    return (
        [result.shape for result in results] == [result.shape for result in expected]
        and bool(((output - expected[0]).norm(dim=-1) <= allowed).all())
        and torch.allclose(logsumexp.double(), expected[1], rtol=1e-6, atol=tolerance)
    )


def assert_attends(query, *args, rounded=False, **options):
    """The op agrees with float64."""
    output, logsumexp = results = attention(query, *args, **options)
    assert (output.dtype, logsumexp.dtype) == (query.dtype, torch.float32)
    assert output.is_contiguous()
    expected = attention(query.double(), *args, op=reference.attention, **options)
    assert is_near(results, expected, rounded)


def rows_for(dtype, format, *shape):
    """Random bits have small values, whose logits would be lost in a 16-bit query's tolerance."""
    if dtype == torch.float32:
        return random_rows(format, *shape)
    return stored_rows(torch.randn(shape), format)


def random_inputs(
    queries,
    keys,
    dim=64,
    value_dim=None,
    heads=(4, 2),
    batch=1,
    formats=("f32", "f32"),
    dtype=torch.float32,
):
    return (
        torch.randn(batch, heads[0], queries, dim).to(dtype),
        rows_for(dtype, formats[0], batch, heads[1], keys, dim),
        rows_for(dtype, formats[1], batch, heads[1], keys, value_dim or dim),
        formats,
    )
