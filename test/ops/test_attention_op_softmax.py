"""The corners of attention's softmax on every back end, on heads of one number each."""

import math

import pytest
import torch
from attention_op_support import assert_attends, attention, both_kernels
from backends import cpu_only, large, query_dtypes
from support import DTYPE_NAMES, DTYPES


def column(values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).view(1, 1, -1, 1)


def attend(queries, dtype, keys, values, query=0.0, **options):
    """With as many equal queries for each of two heads."""
    cache = column(keys, dtype), column(values, dtype), (DTYPE_NAMES[dtype],) * 2
    return attention(torch.full((1, 2, queries, 1), query, dtype=dtype), *cache, **options)


def assert_all(output, value, rtol=1e-4):
    torch.testing.assert_close(output, torch.full_like(output, value), rtol=rtol, atol=0)


@both_kernels
@query_dtypes
def test_rows_with_nothing_to_see(queries, dtype, backend):
    inputs = queries, dtype, [0, 0], [1, 3]
    for mask in [torch.tensor([False, False]), torch.full((2,), -math.inf)]:
        output, logsumexp = attend(*inputs, mask=mask)
        assert_all(output, 0)
        assert_all(logsumexp, -math.inf)
        output, logsumexp = attend(*inputs, mask=mask, sinks=torch.full((2,), 7.0))
        assert_all(output, 0)
        assert_all(logsumexp, 7)


@both_kernels
@query_dtypes
def test_a_mask_of_the_smallest_number_hides_nothing(queries, dtype, backend):
    for kind, copies in backend.combinations(DTYPES * 2, [1, backend.pick(700, 100)]):
        mask = torch.full((2 * copies,), torch.finfo(kind).min, dtype=kind)
        assert_all(attend(queries, dtype, [1, 3] * copies, [1, 3] * copies, mask=mask)[0], 2)


@both_kernels
@query_dtypes
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_hidden_keys_and_values_have_no_effect(queries, dtype, poison, backend):
    for mask in [torch.tensor([True, False]), torch.tensor([0, -math.inf])]:
        assert_all(attend(queries, dtype, [0, poison], [5, poison], mask=mask)[0], 5)
        assert_all(attend(queries, dtype, [poison, 0], [poison, 5], mask=mask.flip(0))[0], 5)


def test_causal_alignment(backend):
    for causal, window, expected in [
        ("upper_left", 0, [1, 1.5]),
        ("lower_right", 0, [2.5, 3]),
        ("lower_right", 2, [3.5, 4.5]),
    ]:
        inputs = 2, torch.float32, [0] * 5, [1, 2, 3, 4, 5]
        output, _ = attend(*inputs, causal=causal, window=window)
        assert output[0, 0, :, 0].tolist() == expected


@both_kernels
@query_dtypes
def test_the_cap_comes_before_the_mask(queries, dtype, backend):
    inputs = queries, dtype, [100, 0], [1, 0], 1.0
    assert_all(attend(*inputs, softcap=1)[0], 0.7311, 1e-4 if dtype == torch.float32 else 6e-3)
    for mask in [torch.tensor([True, False]), torch.tensor([0, -1e4])]:
        assert_all(attend(*inputs, mask=mask, softcap=1)[0], 1)


@both_kernels
@query_dtypes
def test_logits_far_beyond_the_querys_type(queries, dtype, backend):
    assert_all(attend(queries, dtype, [6e4, -6e4], [5, 7], 6e4, scale=1e20)[0], 5)


@cpu_only
@pytest.mark.parametrize("softcap", [1e-30, 0.01, 1, 50, 1e4, 1e30])
def test_the_cap_is_accurate_at_every_size(softcap, backend):
    """With one key, the logsumexp is the logit."""
    sizes = torch.logspace(-6, 38, 4000)
    logits = column(torch.cat([-sizes, torch.zeros(1), sizes]))
    _, actual = attention(logits, column([1]), column([1]), softcap=softcap)
    expected = softcap * torch.tanh(logits[..., 0].double() / softcap)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=0)


@cpu_only
def test_weights_are_accurate_at_every_size(backend):
    logits = column(torch.linspace(-79, 0, 5000))
    output, _ = attention(logits, column([1, 0]), column([1, 0]))
    torch.testing.assert_close(output.double(), logits.double().sigmoid(), rtol=5e-6, atol=0)


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=DTYPE_NAMES.get)
def test_half_precision_sums_in_fp32(queries, dtype, backend):
    keys = backend.pick(4096, 1024)
    assert_all(attend(queries, dtype, [0] * keys, [1000] * keys)[0], 1000)


@large
@cpu_only
@both_kernels
def test_long_sums_stay_accurate(queries, backend):
    value = column([0.1]).expand(1, 1, 100_000, 1)
    assert_attends(torch.zeros(1, 2, queries, 1), value, value)
