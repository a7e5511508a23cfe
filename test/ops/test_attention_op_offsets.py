"""logit_offsets give attention over shifted keys the result of the keys as they were."""

import pytest
import torch
from support import assert_near, band, dense_attention

from torchqkern import reference

ops = torch.ops.torchqkern


def inputs(queries, dtype=torch.float32):
    """query, the shifted keys, their shift, value and sinks."""
    query, key, value = torch.randn(2, 4, queries, 32), *torch.randn(2, 2, 2, 300, 32).half()
    return query.to(dtype), key, torch.randn(2, 2, 1, 32), value, torch.randn(4) + 4


def offsets_of(query, shift):
    return (query.float() * shift.repeat_interleave(2, 1)).sum(-1)


def by_definition(query, key, shift, value, sinks, softcap):
    return dense_attention(
        query, key + shift, value, band(query.shape[2], 300), 0.2, softcap, sinks
    )


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize(
    ("dtype", "softcap"), [(torch.float32, 3.0), (torch.float16, 0.0)], ids=str
)
def test_dense_and_paged(backend, queries, dtype, softcap):
    query, key, shift, value, sinks = tensors = inputs(queries, dtype)
    expected, offsets = by_definition(*tensors, softcap), offsets_of(query, shift)
    cache, options = (key, value, "f16", "f16"), (sinks, 0.2, softcap)
    dense = *cache, None, *options, "lower_right", 0, offsets.mT.contiguous().mT
    output, logsumexp = ops.attention(query, *dense)
    assert_near(output, expected)
    exact, exact_logsumexp = reference.attention(query.double(), *dense)
    assert_near(exact.float(), expected)
    assert_near(logsumexp, exact_logsumexp)

    def by_token(x):
        return x.transpose(1, 2).flatten(0, 1)

    table = torch.arange(2)[:, None].expand(2, 2**40)  # too wide to copy
    starts, lengths = torch.tensor([0, queries, 2 * queries]), torch.tensor([300] * 2)
    paged = by_token(query), *cache, table, starts, lengths, *options, 0, None, by_token(offsets)
    for op in (ops.paged_attention, reference.paged_attention):
        assert_near(op(*paged)[0], by_token(expected))


@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_gradients(softcap):
    query, key, shift, value, sinks = tensors = [t.float().requires_grad_() for t in inputs(5)]
    options = None, sinks, 0.2, softcap, "lower_right", 0, offsets_of(query, shift)
    output, _ = ops.attention(query, key, value, "f32", "f32", *options)
    grad = torch.randn_like(output)
    expected = torch.autograd.grad(by_definition(*tensors, softcap), tensors, grad.double())
    for ours, theirs in zip(torch.autograd.grad(output, tensors, grad), expected, strict=True):
        assert_near(ours, theirs)


def test_they_stay_fp32_under_autocast():
    query, key, shift, value, sinks = tensors = inputs(2)
    options = None, sinks, 0.2, 3.0, "lower_right", 0
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = ops.attention(
            query, key, value, "f16", "f16", *options, logit_offsets=offsets_of(query, shift)
        )
    assert output.dtype == torch.bfloat16
    assert_near(output, by_definition(*tensors, 3.0))
