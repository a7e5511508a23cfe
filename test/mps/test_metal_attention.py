"""Attention on Metal. A head size is compiled into the shader, so most tests share one."""

import itertools
import math

import pytest
import torch
from attention_op_support import assert_attends, attention, random_inputs, random_rows, stored_rows
from metal_support import ON_A_MAC, ops
from support import DTYPES, assert_near, assert_same, every_dtype, every_kv_format

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import KV

pytestmark = pytest.mark.usefixtures("metal")

# With two query heads for a KV head, these take tiles of 8 rows and of 16.
both_tiles = pytest.mark.parametrize("queries", [2, 9], ids=["decode", "prefill"])


def small_inputs(queries, keys, **options):
    return random_inputs(queries, keys, 19, 10, **{"heads": (2, 1)} | options)


@every_kv_format
def test_every_pairing_of_formats(format):
    for other in KV:
        assert_attends(*random_inputs(2, 33, heads=(2, 1), formats=(format, other)))


@pytest.mark.parametrize(
    ("dim", "value_dim", "formats", "dtype"),
    [
        (1, 575, ("bf16", "f16"), torch.float32),
        (576, 512, ("q5_0", "q4_1"), torch.float32),
        (80, 128, ("f16", "q8_0"), torch.float16),
        (128, 33, ("iq4_nl", "bf16"), torch.bfloat16),
    ],
)
def test_head_sizes_and_dtypes(dim, value_dim, formats, dtype):
    query, *cache = random_inputs(5, 140, dim, value_dim, (2, 1), formats=formats)
    assert_attends(query.to(dtype), *cache, causal="lower_right", softcap=5)


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [(1, 1, (1, 1)), (1, 300, (6, 2)), (3, 33, (7, 1)), (45, 32, (1, 1)), (20, 150, (2, 2))],
)
@pytest.mark.parametrize(
    ("causal", "window"),
    [("none", 0), ("upper_left", 2), ("lower_right", 2**63 - 1), ("lower_right", 70)],
)
def test_options_combine(queries, keys, heads, causal, window):
    inputs = small_inputs(queries, keys, heads=heads, batch=2)
    assert_attends(*inputs, causal=causal, window=window)
    mask, sinks = torch.rand(2, 1, queries, keys) < 0.6, 3 * torch.randn(heads[0])
    assert_attends(*inputs, mask, sinks, causal=causal, window=window, softcap=1.5)


@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_masks_broadcast_by_strides(dtype):
    inputs, full = small_inputs(3, 40, batch=2), torch.randn(2, 2, 3, 40)
    full = full > -1 if dtype == torch.bool else full.masked_fill(full < -1, -math.inf).to(dtype)
    for mask in [full[1:], full[:, 1:], full[0, 0], full[..., 5:6], full.mT.contiguous().mT]:
        assert_attends(*inputs, mask)


@pytest.mark.parametrize("format", ["bf16", "q4_1"])
def test_views_give_the_contiguous_result(format):
    *tensors, formats = random_inputs(2, 40, batch=2, formats=(format, format))
    sinks = torch.randn(8).bfloat16()[::2]
    for view in [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.repeat(1, 1, 2, 2)[:, :, ::2, 1 : t.shape[-1] + 1].copy_(t),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1, :, :1].expand_as(t),
    ]:
        expected = attention(*(view(t).contiguous() for t in tensors), formats, sinks=sinks.float())
        assert_same(attention(*map(view, tensors), formats, sinks=sinks), expected)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_inputs(empty):
    batch, heads, queries, keys = (
        {"batch": 2, "heads": 2, "queries": 3, "keys": 5} | {empty: 0}
    ).values()
    output, logsumexp = attention(*small_inputs(queries, keys, heads=(heads, heads), batch=batch))
    assert_same(output, torch.zeros(batch, heads, queries, 10))
    assert_same(logsumexp, torch.full((batch, heads, queries), -math.inf))


@both_tiles
@pytest.mark.parametrize("poisoned", range(3), ids=["query", "key", "value"])
def test_nan_shows_in_the_rows_that_see_it_alone(queries, poisoned):
    inputs, options = small_inputs(queries, 200), {"causal": "lower_right", "softcap": 20}
    expected, _ = attention(*inputs, **options)
    inputs[poisoned][0, 0, -1] = expected[0, : 2 if poisoned else 1, -1] = math.nan
    assert_same(attention(*inputs, **options)[0], expected)


def test_large_logits():
    query, *cache = small_inputs(2, 140, heads=(4, 2))
    assert_attends(query * 1e20, *cache)
    assert_attends(query * 1e20, *cache, softcap=5)
    assert_attends(query, *cache, scale=-0.25, sinks=torch.tensor([-math.inf, -1e30, 0, 30]))


@pytest.mark.skipif(ON_A_MAC, reason="a GPU has no untouched pages that cost nothing")
def test_offsets_beyond_32_bits():
    rows = random_rows("q8_0", 1, 1, 2, 64)
    far = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(2**32 + 70))
    far = far.as_strided(rows.shape, (0, 0, 2**32 + 2, 1)).copy_(rows)
    assert_attends(torch.randn(1, 1, 1, 64), far, far, ("q8_0", "q8_0"))


# ---- Paged


def paged_inputs(sequences, block_size, window=0):
    """For (queries, keys) of each sequence. Entries that no query sees are far out of range."""
    counts = [math.ceil(keys / block_size) for _, keys in sequences]
    pools = [random_rows(f, sum(counts), 2, block_size, 64) for f in ("q8_0", "q4_0")]
    table = torch.zeros(len(sequences), max(counts), dtype=torch.int32)
    unseen = torch.ones_like(table, dtype=torch.bool)
    for n, blocks in enumerate(torch.randperm(sum(counts)).split(counts)):
        queries, keys = sequences[n]
        table[n, : len(blocks)] = blocks
        first = max(keys - queries - window + 1, 0) // block_size if window else 0
        unseen[n, first : len(blocks)] = queries == 0
    starts = torch.tensor([0, *itertools.accumulate(queries for queries, _ in sequences)])
    lengths, query = torch.tensor([keys for _, keys in sequences]), torch.randn(starts[-1], 4, 64)
    rest = [*pools, "q8_0", "q4_0", table, starts, lengths, torch.randn(4), 0.2, 3.0, window]
    expected = reference.paged_attention(query.double(), *rest)
    table[unseen] = 2**30
    return [query, *rest], expected


@pytest.mark.parametrize(("block_size", "window"), [(1, 0), (7, 50), (32, 1), (256, 0)])
@pytest.mark.parametrize("most", [1, 35], ids=["decode", "mixed"])
def test_paged(block_size, window, most):
    sequences = [(1, 1), (0, 9), (most, 40), (1, 200), (0, 0), (3, 130), (1, 32)]
    arguments, expected = paged_inputs(sequences, block_size, window)
    for result, wanted in zip(ops.paged_attention(*arguments), expected, strict=True):
        assert result.is_contiguous()
        assert_near(result, wanted)


@pytest.mark.parametrize(("tensor", "value"), [(5, -1), (5, 9), (7, 0), (7, 49), (7, 2**40)])
def test_a_bad_block_or_length_gives_nan_for_its_sequence(tensor, value):
    arguments, (expected, _) = paged_inputs([(1, 40), (2, 40), (1, 40)], 16)
    arguments[tensor][1] = value
    output, _ = ops.paged_attention(*arguments)
    assert output[1:3].isnan().all()
    assert_near(output[[0, 3]], expected[[0, 3]])


@pytest.mark.parametrize("starts", [[0, 1, 2**40, 4], [-5, 1, 3, 4], [0, 1, 0, 4], [0, 1, 3, 3]])
def test_bad_query_starts_touch_nothing_outside_their_tensors(starts):
    arguments, (expected, _) = paged_inputs([(1, 40), (2, 40), (1, 40)], 16)
    arguments[6] = torch.tensor(starts)
    output, _ = ops.paged_attention(*arguments)
    assert output.shape == expected.shape
    if starts[2] > 0:  # else the last sequence claims the first query too
        assert_near(output[0], expected[0])


# Faults that users have reported in other libraries.


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).view(1, 1, -1, 1)


def assert_gives(value, queries, key, values, query=0.0, **options):
    output, _ = attention(torch.full((1, 2, queries, 1), query), key, values, **options)
    torch.testing.assert_close(output, torch.full_like(output, value), rtol=1e-4, atol=0)


@both_tiles
def test_rows_with_nothing_to_see(queries):
    for mask in [torch.tensor([False, False]), torch.full((2,), -math.inf)]:
        assert_gives(0, queries, column(0, 0), column(1, 3), mask=mask)


@every_dtype
@pytest.mark.parametrize("copies", [1, 100], ids=["whole", "split"])
def test_a_mask_of_the_smallest_number_hides_nothing(dtype, copies):
    value = column(*[1, 3] * copies)
    assert_gives(2, 1, value, value, mask=torch.tensor(torch.finfo(dtype).min, dtype=dtype))


@both_tiles
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_hidden_keys_and_values_have_no_effect(queries, poison):
    for mask in [torch.tensor([True, False]), torch.tensor([0, -math.inf])]:
        assert_gives(5, queries, column(0, poison), column(5, poison), mask=mask)
        assert_gives(5, queries, column(poison, 0), column(poison, 5), mask=mask.flip(0))


def test_causal_alignment():
    inputs = column(0, 0), column(0, 0, 0, 0, 0), column(1, 2, 3, 4, 5)
    for causal, expected in [("upper_left", column(1, 1.5)), ("lower_right", column(2.5, 3))]:
        torch.testing.assert_close(attention(*inputs, causal=causal)[0], expected)


@both_tiles
def test_the_cap_comes_before_the_mask(queries):
    inputs = queries, column(100, 0), column(1, 0), 1.0
    assert_gives(0.7311, *inputs, softcap=1)
    assert_gives(1, *inputs, softcap=1, mask=torch.tensor([True, False]))


def test_half_precision_sums_in_fp32():
    value = column(*[1000] * 4096, dtype=torch.float16)
    assert attention(column(0, dtype=torch.float16), value, value, ("f16", "f16"))[0].item() == 1000


@pytest.mark.parametrize("dim", [80, 96, 192, 256])
def test_head_sizes_with_a_quantized_cache(dim):
    values = torch.tensor([1.0, 2.0]).view(1, 2, 1, 1).expand(1, 2, 5, dim)
    cache = tq.KVCache(1, 2, dim, "q8_0", "q4_0", rotate=dim == 96)
    cache.append(torch.randn(1, 2, 5, dim), values)
    output = cache.attend(torch.randn(1, 2, 1, dim))
    torch.testing.assert_close(output, values[:, :, :1], rtol=1e-2, atol=0)


@every_kv_format
def test_tiny_rows_stay_finite(format):
    rows = torch.tensor([0, 1e-11, 1e-38]).view(1, 1, 3, 1).repeat(1, 1, 1, 64)
    cache = stored_rows(torch.ones_like(rows), format)
    ops.kv_write(cache, rows, format)
    output, _ = attention(torch.randn(1, 1, 1, 64), cache, cache, (format, format))
    assert (output.abs() <= 1e-11).all()
