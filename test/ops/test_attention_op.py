"""torch.ops.torchqkern.attention on every back end, against float64."""

import math

import pytest
import torch
from attention_op_support import (
    assert_attends,
    attention,
    both_kernels,
    ops,
    random_inputs,
    random_rows,
    stored_rows,
)
from backends import large, query_dtypes, swept_kv_formats, with_untouched_pages
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    DTYPE_NAMES,
    DTYPES,
    assert_same,
    before_guard_page,
    every_dtype,
    threads,
    untouched,
)

from torchqkern._formats import KV, KV_DTYPES


def small_inputs(queries, keys, dtype=torch.float32, **options):
    """Metal compiles a shader for each head size, so most tests share these."""
    formats = (DTYPE_NAMES[dtype],) * 2
    return random_inputs(queries, keys, 40, 19, formats=formats, dtype=dtype, **options)


@both_kernels
@query_dtypes
def test_every_format_as_keys_and_as_values(queries, dtype, backend):
    for formats in backend.combinations(KV, KV[::-1]):
        inputs = random_inputs(queries, 33, heads=(2, 1), formats=formats, dtype=dtype)
        assert_attends(*inputs, rounded=backend.rounds_attention)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_bf16_query_of_any_size_meets_q8_0_keys_with_no_further_rounding(size, group, isa):
    """The CPU's decode kernel takes it as int16, whose unit the largest feature sets."""
    query, key, value, formats = random_inputs(
        1, 70, 96, 32, (group, 1), 3, ("q8_0",) * 2, torch.bfloat16
    )
    query[..., 5] *= 20
    query *= size
    query[1, 0, 0, 7], query[2, 0] = torch.nan, 0
    logsumexp = attention(query, key, value, formats, scale=0.05 / size)[1]
    expected = attention(query.float(), key, value, formats, scale=0.05 / size)[1]
    assert logsumexp.isnan().sum() == 1
    torch.testing.assert_close(logsumexp, expected, rtol=0, atol=2e-3, equal_nan=True)


@swept_kv_formats
def test_every_row_count(format, backend):
    for group in [*range(1, 10), 15, 16, 17, 33]:
        assert_attends(*random_inputs(1, 70, heads=(group, 1), formats=(format, format)))


@swept_kv_formats
@query_dtypes
def test_head_sizes_read_nothing_past_the_end(format, dtype, backend):
    dims = [32, 96, 160, 192, 256, 576]
    if format in KV_DTYPES:
        dims = backend.pick([1, 7, 20, 31, 33, 72, 80, 129, 575, *dims], [1, 7, 80, 72, 129, 575])
    sizes = list(zip(dims, reversed(dims), strict=True))
    for queries, both_dims in backend.combinations([2, backend.pick(37, 9)], sizes):
        *tensors, formats = random_inputs(queries, 45, *both_dims, (2, 1), 1, (format,) * 2, dtype)
        mask = before_guard_page(torch.rand(queries, 45) < 0.9)
        guarded = map(before_guard_page, tensors)
        assert_attends(*guarded, formats, mask, rounded=backend.rounds_attention)


@every_dtype
@both_kernels
def test_query_dtypes(dtype, queries, backend):
    pairs = backend.pick([(format,) * 2 for format in KV], [backend.kv_formats[-2:]])
    for formats in pairs:
        inputs = random_inputs(queries, 301, 96, heads=(2, 1), formats=formats, dtype=dtype)
        options = {"causal": "lower_right", "window": 200, "softcap": 5}
        assert_attends(*inputs, **options, rounded=backend.rounds_attention)


@query_dtypes
@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [(1, 1, (1, 1)), (1, 300, (6, 2)), (3, 33, (7, 1)), (70, 9, (1, 1)), (40, 150, (2, 2))],
)
def test_alignments_windows_and_batches(queries, keys, heads, dtype, backend):
    inputs = small_inputs(queries, keys, dtype, heads=heads, batch=2)
    mask, sinks = torch.rand(2, 1, queries, keys) < 0.6, 3 * torch.randn(heads[0])
    extras = [{}, {"mask": mask, "sinks": sinks, "softcap": 1.5}]
    bands = [("none", 0), ("upper_left", 0), ("upper_left", 2), ("lower_right", 1)]
    bands += [("lower_right", 70), ("lower_right", 2**63 - 1)]
    for (causal, window), extra in backend.combinations(bands, extras):
        options = {"causal": causal, "window": window, **extra}
        assert_attends(*inputs, **options, rounded=backend.rounds_attention)


@large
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
def test_options_combine(
    queries, keys, heads, causal, window, softcap, density, has_sinks, backend
):
    assert_attends(
        *random_inputs(queries, keys, 16, 24, heads, batch=2),
        mask=None if density is None else torch.rand(2, 1, queries, keys) < density,
        sinks=torch.randn(heads[0]) * 3 if has_sinks else None,
        causal=causal,
        window=0 if causal == "none" else window,
        softcap=softcap,
    )


@both_kernels
@query_dtypes
def test_masks_broadcast_by_strides(queries, dtype, backend):
    keys = backend.pick(210, 70)
    inputs = small_inputs(queries, keys, dtype, heads=(2, 1), batch=2)
    full = torch.randn(2, 2, queries, keys)
    full[(full < -1) | (torch.arange(keys) < keys // 2)] = -math.inf
    views = [(0,), (0, 0), (0, 0, 0), (0, 0, 0, -1)]
    views += backend.combinations(*[[slice(None), slice(-1, None)]] * 4)
    views += [(slice(None),) * dim + (slice(-1, None),) for dim in range(4)]
    masks = [full > -math.inf, *(full.to(kind) for kind in DTYPES)]
    for mask, view in backend.combinations(masks, views):
        assert_attends(*inputs, mask[tuple(view)], rounded=backend.rounds_attention)
    for mask in masks:
        assert_attends(*inputs, mask.mT.contiguous().mT, rounded=backend.rounds_attention)


@both_kernels
@pytest.mark.parametrize("format", ["bf16", "q4_1"])
def test_views_give_the_contiguous_result(queries, format, backend):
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
def test_bits_depend_on_neither_threads_nor_batch(shape, dtype, isa):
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


def test_a_batch_too_large_for_one_wave(isa):
    query, key, value, _ = random_inputs(16, 2048, 1, 576, heads=(1, 1))
    query = torch.randn(70, 1, 16, 1)
    output, _ = attention(query, key.expand(70, -1, -1, -1), value.expand(70, -1, -1, -1))
    for b in (0, 56, 69):
        assert_same(output[b], attention(query[b : b + 1], key, value)[0][0])


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_inputs(empty, backend):
    sizes = {"batch": 2, "heads": 2, "queries": 40, "keys": 5} | {empty: 0}
    batch, heads, queries, keys = sizes.values()
    output, logsumexp = attention(*small_inputs(queries, keys, heads=(heads, heads), batch=batch))
    assert_same(output, torch.zeros(batch, heads, queries, 19))
    assert_same(logsumexp, torch.full((batch, heads, queries), -math.inf))


@both_kernels
@query_dtypes
@pytest.mark.parametrize("format", ["bf16", "q4_1"])
def test_nan_shows_in_the_rows_that_see_it_alone(queries, dtype, format, backend):
    shape = queries, backend.pick(1200, 200)
    *clean, formats = random_inputs(*shape, formats=(format, format), dtype=dtype)
    for poisoned, softcap in backend.combinations(range(3), [20, 0]):
        options = {"causal": "lower_right", "softcap": softcap}
        expected, _ = attention(*clean, formats, **options)
        inputs = [tensor.clone() for tensor in clean]
        inputs[poisoned][0, 0, -1] = math.nan if inputs[poisoned].is_floating_point() else 255
        expected[0, : 2 if poisoned else 1, -1] = math.nan
        output, _ = attention(*inputs, formats, **options)
        # The CPU adds up a tile that holds a NaN in another order.
        tolerance = {} if backend.kind == "cpu" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(output, expected, equal_nan=True, **tolerance)


@both_kernels
def test_large_logits(queries, backend):
    query, *cache = small_inputs(queries, backend.pick(400, 140))
    assert_attends(query * 20, *cache, softcap=5)
    assert_attends(query, *cache, scale=-0.25, sinks=torch.tensor([-math.inf, -1e30, 0, 30]))
    assert_attends(query * 1e20, *cache)
    assert_attends(query * 1e20, *cache, softcap=5)


@both_kernels
@swept_kv_formats
def test_tiny_rows_stay_finite(queries, format, backend):
    for size in (0, 1e-11, 1e-38):
        rows = stored_rows(torch.ones(1, 1, 3, 64), format)
        ops.kv_write(rows, torch.full((1, 1, 3, 64), float(size)), format)
        output, _ = attention(torch.randn(1, 2, queries, 64), rows, rows, (format, format))
        assert (output.abs() <= 2 * size).all()


@with_untouched_pages
@both_kernels
def test_offsets_beyond_32_bits(queries, backend):
    rows = random_rows("q4_1", 1, 1, 2, 64)
    far = untouched(2**32 + 64).as_strided(rows.shape, (0, 0, 2**32 + 4, 1)).copy_(rows)
    assert_attends(torch.randn(1, 1, queries, 64), far, far, ("q4_1", "q4_1"))
