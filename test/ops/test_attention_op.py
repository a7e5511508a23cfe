"""torch.ops.torchqkern.attention on each instruction set, against float64."""

import itertools
import math

import pytest
import torch
from attention_op_support import (
    assert_attends,
    attention,
    both_kernels,
    random_inputs,
    random_rows,
    stored_rows,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same, before_guard_page, every_dtype, every_kv_format, threads

from torchqkern._formats import KV, KV_DTYPES

pytestmark = pytest.mark.usefixtures("isa")


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def zero_queries(count):
    return torch.zeros(1, 2, count, 1)


def assert_all(output, value):
    torch.testing.assert_close(output, torch.full_like(output, value), rtol=1e-4, atol=0)


@both_kernels
def test_every_pairing_of_formats(queries):
    for formats in itertools.product(KV, repeat=2):
        assert_attends(*random_inputs(queries, 33, formats=formats))


@every_kv_format
def test_every_row_count(format):
    for group in [*range(1, 10), 15, 16, 17, 33]:
        assert_attends(*random_inputs(1, 70, heads=(group, 1), formats=(format, format)))


@every_kv_format
@both_kernels
def test_head_sizes_read_nothing_past_the_end(format, queries):
    ragged = [1, 7, 31, 33, 80, 575] if format in KV_DTYPES else []
    dims = [*ragged, 32, 96, 192, 256, 576]
    for dim, value_dim in zip(dims, reversed(dims), strict=True):
        *tensors, formats = random_inputs(queries, 45, dim, value_dim, formats=(format, format))
        mask = before_guard_page(torch.rand(queries, 45) < 0.9)
        assert_attends(*map(before_guard_page, tensors), formats, mask)


@every_dtype
@both_kernels
@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "q8_0", "q5_1"])
def test_query_dtypes(dtype, queries, format):
    query, *cache = random_inputs(queries, 301, 96, formats=(format, format))
    assert_attends(query.to(dtype), *cache, causal="lower_right", window=200, softcap=5)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    queries=st.sampled_from([1, 2, 3, 8, 17, 95, 130, 290]),
    keys=st.sampled_from([1, 2, 31, 32, 33, 96, 97, 257, 1100]),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    causal=st.sampled_from(["none", "upper_left", "lower_right"]),
    window=st.sampled_from([0, 1, 2, 32, 100, 2**63 - 1]),
    softcap=st.sampled_from([0, 1.5]),
    density=st.sampled_from([None, 0.02, 0.7]),
    has_sinks=st.booleans(),
)
def test_options_combine(queries, keys, heads, causal, window, softcap, density, has_sinks):
    assert_attends(
        *random_inputs(queries, keys, 16, 24, heads, batch=2),
        mask=None if density is None else torch.rand(2, 1, queries, keys) < density,
        sinks=torch.randn(heads[0]) * 3 if has_sinks else None,
        causal=causal,
        window=0 if causal == "none" else window,
        softcap=softcap,
    )


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_masks_broadcast_by_strides(queries, dtype):
    inputs = random_inputs(queries, 210, 8, batch=2)
    full = torch.randn(2, 4, queries, 210)
    full[(full < -1) | (torch.arange(210) < 100)] = -math.inf
    full = full > -math.inf if dtype == torch.bool else full.to(dtype)
    for kept in itertools.product([slice(None), slice(-1, None)], repeat=4):
        assert_attends(*inputs, full[kept])
    for mask in [full[0], full[0, 0], full[0, 0, 0], full[0, 0, 0, -1], full.mT.contiguous().mT]:
        assert_attends(*inputs, mask)


@both_kernels
@pytest.mark.parametrize("format", ["bf16", "q4_0"])
def test_views_give_the_contiguous_result(queries, format):
    views = [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.repeat(1, 1, 2, 2)[:, :, ::2, 1 : t.shape[-1] + 1].copy_(t),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1, :1].expand_as(t),
        lambda t: t[:, :, :1].expand_as(t),
    ]
    *tensors, formats = random_inputs(queries, 50, batch=2, formats=(format, format))
    sinks = torch.randn(8).bfloat16()[::2]
    for view in views:
        strided = [view(t) for t in tensors]
        dense = [t.contiguous() for t in strided]
        assert_same(
            attention(*strided, formats, sinks=sinks),
            attention(*dense, formats, sinks=sinks.float()),
        )


@pytest.mark.parametrize("shape", [(1, 3000), (9, 1500), (150, 1100), (500, 500)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bits_depend_on_neither_threads_nor_batch(shape, dtype):
    query, key, value, formats = random_inputs(*shape, 32, batch=2, formats=("q8_0", "f16"))
    query = query.to(dtype)
    options = {"causal": "lower_right", "window": shape[1] - 71, "softcap": 30}
    with threads(1):
        expected = attention(query, key, value, formats, **options)
        alone = attention(query[1:], key[1:], value[1:], formats, **options)
    assert_same(alone, [t[1:] for t in expected])
    for count in (2, 7):
        with threads(count):
            assert_same(attention(query, key, value, formats, **options), expected)


def test_a_batch_too_large_for_one_wave():
    query, key, value, _ = random_inputs(16, 2048, 1, 576, heads=(1, 1))
    query = torch.randn(70, 1, 16, 1)
    output, _ = attention(query, key.expand(70, -1, -1, -1), value.expand(70, -1, -1, -1))
    for b in (0, 56, 69):
        assert_same(output[b], attention(query[b : b + 1], key, value)[0][0])


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_inputs(empty):
    sizes = {"batch": 2, "heads": 2, "queries": 40, "keys": 5} | {empty: 0}
    batch, heads, queries, keys = sizes.values()
    output, logsumexp = attention(*random_inputs(queries, keys, 8, 3, (heads, heads), batch))
    assert_same(output, torch.zeros(batch, heads, queries, 3))
    assert_same(logsumexp, torch.full((batch, heads, queries), -math.inf))


@both_kernels
def test_rows_with_nothing_to_see(queries):
    inputs = zero_queries(queries), column(0, 0), column(1, 3)
    for mask in [torch.tensor([False, False]), torch.full((2,), -math.inf)]:
        output, logsumexp = attention(*inputs, mask=mask)
        assert_all(output, 0)
        assert_all(logsumexp, -math.inf)
        output, logsumexp = attention(*inputs, mask=mask, sinks=torch.full((2,), 7.0))
        assert_all(output, 0)
        assert_all(logsumexp, 7)


@both_kernels
@every_dtype
@pytest.mark.parametrize("copies", [1, 700])
def test_a_mask_of_the_smallest_number_hides_nothing(queries, dtype, copies):
    value = column(*[1, 3] * copies)
    mask = torch.full((2 * copies,), torch.finfo(dtype).min, dtype=dtype)
    assert_all(attention(zero_queries(queries), value, value, mask=mask)[0], 2)


@both_kernels
@every_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_hidden_keys_and_values_have_no_effect(queries, dtype, poison):
    query, key, value = zero_queries(queries).to(dtype), column(0, poison), column(5, poison)
    for mask in [torch.tensor([True, False]), torch.tensor([0, -math.inf])]:
        assert_all(attention(query, key, value, mask=mask)[0], 5)
        assert_all(attention(query, key.flip(2), value.flip(2), mask=mask.flip(0))[0], 5)


@both_kernels
@pytest.mark.parametrize("softcap", [0, 20])
@pytest.mark.parametrize("poisoned", range(3), ids=["query", "key", "value"])
def test_nan_shows_in_the_rows_that_see_it_alone(queries, softcap, poisoned):
    inputs = random_inputs(queries, 1200, 40)
    options = {"causal": "lower_right", "softcap": softcap}
    expected, _ = attention(*inputs, **options)
    inputs[poisoned][0, 0, -1] = math.nan
    expected[0, : 2 if poisoned else 1, -1] = math.nan
    torch.testing.assert_close(attention(*inputs, **options)[0], expected, equal_nan=True)


def test_causal_alignment():
    inputs = zero_queries(2), column(0, 0, 0, 0, 0), column(1, 2, 3, 4, 5)
    assert attention(*inputs, causal="upper_left")[0][0, 0, :, 0].tolist() == [1, 1.5]
    assert attention(*inputs, causal="lower_right")[0][0, 0, :, 0].tolist() == [2.5, 3]
    assert attention(*inputs, causal="lower_right", window=2)[0][0, 0, :, 0].tolist() == [3.5, 4.5]


@both_kernels
def test_the_cap_comes_before_the_mask(queries):
    inputs = zero_queries(queries) + 1, column(100, 0), column(1, 0)
    assert_all(attention(*inputs, softcap=1)[0], 0.7311)
    for mask in [torch.tensor([True, False]), torch.tensor([0, -1e4])]:
        assert_all(attention(*inputs, mask=mask, softcap=1)[0], 1)


@pytest.mark.parametrize("softcap", [1e-30, 0.01, 1, 50, 1e4, 1e30])
def test_the_cap_is_accurate_at_every_size(softcap):
    """With one key, the logsumexp is the logit."""
    sizes = torch.logspace(-6, 38, 4000)
    logits = torch.cat([-sizes, torch.zeros(1), sizes]).view(1, 1, -1, 1)
    _, actual = attention(logits, column(1), column(1), softcap=softcap)
    expected = softcap * torch.tanh(logits[..., 0].double() / softcap)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=0)


def test_weights_are_accurate_at_every_size():
    logits = torch.linspace(-79, 0, 5000).view(1, 1, -1, 1)
    output, _ = attention(logits, column(1, 0), column(1, 0))
    torch.testing.assert_close(output.double(), logits.double().sigmoid(), rtol=5e-6, atol=0)


@both_kernels
def test_large_logits(queries):
    query, *cache = random_inputs(queries, 400)
    assert_attends(query * 20, *cache, softcap=5)
    assert_attends(query, *cache, scale=-0.25, sinks=torch.tensor([-math.inf, -1e30, 0, 30]))
    assert_attends(query * 1e20, *cache)


@both_kernels
def test_half_precision_sums_in_fp32(queries):
    value = torch.full((1, 1, 4096, 1), 1000, dtype=torch.float16)
    output, _ = attention(zero_queries(queries).half(), value, value, ("f16", "f16"))
    assert_all(output, 1000)


@both_kernels
def test_long_sums_stay_accurate(queries):
    value = torch.full((1, 1, 1, 1), 0.1).expand(1, 1, 100_000, 1)
    assert_attends(zero_queries(queries), value, value)


@both_kernels
@every_kv_format
def test_tiny_rows_stay_finite(queries, format):
    for size in (0, 1e-11, 1e-38):
        rows = stored_rows(torch.full((1, 1, 3, 32), float(size)), format)
        output, _ = attention(torch.randn(1, 2, queries, 32), rows, rows, (format, format))
        assert (output.abs() <= 2 * size).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_offsets_beyond_32_bits(queries):
    """Only the touched pages of the 4 GiB are ever resident."""
    rows = random_rows("q8_0", 1, 1, 2, 32)
    far = torch.empty_strided(rows.shape, (0, 0, 2**32 + 2, 1), dtype=torch.uint8).copy_(rows)
    assert_attends(torch.randn(1, 1, queries, 32), far, far, ("q8_0", "q8_0"))
