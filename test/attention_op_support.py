"""Inputs for the attention ops, and their result in float64."""

import math

import pytest
import torch
from support import random_canonical

from torchqkern import reference

ops = torch.ops.torchqkern

FLOAT_FORMATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
BLOCK_FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]
KV_FORMATS = [*FLOAT_FORMATS, *BLOCK_FORMATS]
BOUNDS = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 5e-3}

every_kv_format = pytest.mark.parametrize("format", KV_FORMATS)
# With two query heads for a KV head, the first takes the decode kernel and the second prefill's.
both_kernels = pytest.mark.parametrize("queries", [2, 37], ids=["decode", "prefill"])


def random_rows(format, *shape):
    """Stored rows; the quantized ones are random bits, so that every code occurs."""
    if format in FLOAT_FORMATS:
        return torch.randn(shape).to(FLOAT_FORMATS[format])
    return random_canonical(format, *shape)[0]


def stored(rows, format):
    if format in FLOAT_FORMATS:
        return rows.to(FLOAT_FORMATS[format])
    return ops.quantize(rows, format)[0]


def decoded(rows, format):
    if format in FLOAT_FORMATS:
        return rows.double()
    dim = rows.shape[-1] // stored(torch.zeros(1, 32), format).shape[-1] * 32
    scales = torch.empty(*rows.shape[:-2], 0)
    return reference.dequantize(rows, scales, format, dim, torch.float64)


def attention(query, key, value, formats=("f32", "f32"), mask=None, sinks=None, **options):
    options = {
        "scale": query.shape[-1] ** -0.5,
        "softcap": 0,
        "causal": "none",
        "window": 0,
    } | options
    return ops.attention(query, key, value, *formats, mask, sinks, **options)


def expected_attention(
    query,
    key,
    value,
    formats=("f32", "f32"),
    mask=None,
    sinks=None,
    scale=None,
    softcap=0,
    causal="none",
    window=0,
):
    group = query.shape[1] // key.shape[1]
    key = decoded(key, formats[0]).repeat_interleave(group, 1)
    value = decoded(value, formats[1]).repeat_interleave(group, 1)
    logits = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if mask is not None:
        logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    if causal != "none":
        queries, keys = logits.shape[-2:]
        position = torch.arange(queries) + (keys - queries if causal == "lower_right" else 0)
        age = position[:, None] - torch.arange(keys)
        logits = logits.where((age >= 0) & (age < (window or math.inf)), -math.inf)
    logsumexp = logits.logsumexp(-1)
    if sinks is not None:
        logsumexp = logsumexp.logaddexp(sinks.double()[:, None])
    return (logits - logsumexp[..., None]).exp().nan_to_num() @ value, logsumexp


def assert_attends(query, *args, **options):
    """The op agrees with float64: each row of the output in L2, and the logsumexp."""
    output, logsumexp = attention(query, *args, **options)
    expected, expected_logsumexp = expected_attention(query, *args, **options)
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
