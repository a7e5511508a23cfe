"""Inputs for the attention ops, and their result in float64."""

import pytest
import torch
from support import random_canonical

from torchqkern import reference
from torchqkern._formats import KV_DTYPES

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


def assert_attends(query, *args, **options):
    """The op agrees with float64: each row of the output in L2, and the logsumexp."""
    output, logsumexp = attention(query, *args, **options)
    expected, expected_logsumexp = attention(
        query.double(), *args, op=reference.attention, **options
    )
    assert (output.dtype, logsumexp.dtype) == (query.dtype, torch.float32)
    assert output.shape == expected.shape and output.is_contiguous()
    sizes = expected.norm(dim=-1)
    allowed = BOUNDS[query.dtype] * (sizes + sizes.mean() * (sizes > 0))
    assert ((output - expected).norm(dim=-1) <= allowed).all()
    tolerance = 1e-2 if query.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(logsumexp.double(), expected_logsumexp, rtol=1e-6, atol=tolerance)


def random_inputs(
    queries, keys, dim=64, value_dim=None, heads=(4, 2), batch=1, formats=("f32", "f32")
):
    return (
        torch.randn(batch, heads[0], queries, dim),
        random_rows(formats[0], batch, heads[1], keys, dim),
        random_rows(formats[1], batch, heads[1], keys, value_dim or dim),
        formats,
    )
