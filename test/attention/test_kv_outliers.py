"""Keys with offsets and outliers, under the caches' default settings."""

import pytest
import torch
from support import assert_near, assert_same, band, dense_attention
from torch.nn.attention.bias import causal_lower_right

import torchqkern as tq
from torchqkern._formats import KV, KV_DTYPES
from torchqkern.cli._check import relative_error

randn = torch.randn
QUANTIZED = [format for format in KV if format not in KV_DTYPES]
CHANNELS = [30, 31, 62, 63]


def plain(query, key):
    return query, key


def offset(query, key):
    key = key.clone()
    key[..., CHANNELS] += torch.tensor([150.0, -150, 150, 40])
    return query, key


def outlier(query, key):
    factor = torch.ones(64).index_fill(0, torch.tensor(CHANNELS[::2]), 30)
    return query / factor, key * factor


def through_kv_cache(format, query, key, value, first, **options):
    cache = tq.KVCache(2, 2, 64, format, format)
    cache.append(key[:, :, :first], value[:, :, :first])
    cache.append(key[:, :, first:], value[:, :, first:])
    return cache.attend(query, **options)


def through_pool(format, query, key, value, first, **options):
    pool = tq.PagedKVCache(2, 64, format, format, max_bytes=1 << 16)
    for part in (slice(first), slice(first, None)):
        rows = [x[:, :, part].transpose(1, 2).flatten(0, 1) for x in (key, value)]
        pool.append(["a", "b"], *rows, [len(rows[0]) // 2] * 2)
    y = pool.attend(["a", "b"], query.transpose(1, 2).flatten(0, 1), [8, 8], **options)
    return y.unflatten(0, (2, 8)).transpose(1, 2)


def errors(kinds, format, through=through_kv_cache, first=20, **options):
    query, key, value = randn(2, 4, 8, 64), randn(2, 2, 40, 64), randn(2, 2, 40, 64)
    for kind in kinds:
        q, k = kind(query, key)
        expected = dense_attention(q, k, value, band(8, 40), **options)
        y = through(format, q, k, value, first, **options)
        yield relative_error(y, expected)


@pytest.mark.parametrize("format", QUANTIZED)
def test_each_format_loses_little_more_than_on_plain_keys(format, backend):
    base, shifted, scaled = errors([plain, offset, outlier], format)
    assert shifted < 1.15 * base and scaled < 1.6 * base


@pytest.mark.parametrize("through", [through_kv_cache, through_pool])
@pytest.mark.parametrize("first", [1, 2, 40])
@pytest.mark.parametrize("seen_by", ["nothing", "softcap", "sinks"])
def test_an_offset_is_found_from_any_start_and_logits_still_hold_it(seen_by, first, through):
    options = {"softcap": {"softcap": 30.0}, "sinks": {"sinks": randn(4)}}.get(seen_by, {})
    base, shifted = errors([plain, offset], "q8_0", through, first, **options)
    assert shifted < 1.15 * base


@pytest.mark.parametrize("through", [through_kv_cache, through_pool])
def test_a_softcap_and_sinks_see_the_offset_on_each_back_end(through, backend):
    base, shifted = errors([plain, offset], "q8_0", through, softcap=30.0, sinks=randn(4))
    assert shifted < 1.15 * base


def test_without_rotation_the_same_keys_lose_far_more():
    def unrotated(format, query, key, value, first):
        cache = tq.KVCache(2, 2, 64, format, format, rotate=False)
        cache.append(key, value)
        return cache.attend(query)

    base, shifted, scaled = errors([plain, offset, outlier], "q8_0", unrotated)
    assert shifted > 10 * base and scaled > 4 * base


@pytest.fixture
def cache():
    cache = tq.KVCache(2, 2, 64)
    _, key = offset(*outlier(1, randn(2, 2, 9, 64)))
    cache.append(key * torch.tensor([1, -1]).view(2, 1, 1, 1), randn(2, 2, 9, 64))
    return cache


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[1],
        lambda x: x[1, 0],
        lambda x: x[1:, 1:, 2:7],
        lambda x: x[:, :, 3],
        lambda x: x[:, :, 3][:, 1:],
        lambda x: x.index_select(0, torch.tensor([1, 1, 0])),
        lambda x: x.index_select(2, torch.tensor([4, 4])).clone(),
    ],
)
@pytest.mark.parametrize("batch", [(), (3, 1)])
def test_slices_of_keys_keep_their_offsets(cache, change, batch):
    keys, floats = change(cache.keys), change(cache.keys.dequantize())
    assert_same(keys.dequantize(), floats)
    query = randn(*batch, *floats.shape[:-2], 2, 64) / 30
    for value in (change(cache.values), keys):
        y = tq.scaled_dot_product_attention(query, keys, value, softcap=2.0)
        expected = tq.scaled_dot_product_attention(query, floats, value.dequantize(), softcap=2.0)
        assert_near(y, expected, slack=5)


def test_the_gradient_goes_through_the_offsets(cache):
    query = (randn(2, 4, 3, 64) / 30).requires_grad_()
    options = {"enable_gqa": True, "softcap": 2.0, "sinks": randn(4)}
    gradients = [
        torch.autograd.grad(
            tq.scaled_dot_product_attention(query, *rows, causal_lower_right(3, 9), **options)
            .square()
            .sum(),
            query,
        )[0]
        for rows in [
            (cache.keys, cache.values),
            (cache.keys.dequantize(), cache.values.dequantize()),
        ]
    ]
    assert_near(*gradients, slack=20)


def test_a_sequence_takes_its_offsets_along_and_a_new_one_has_its_own(cache):
    before = cache.keys.dequantize()
    cache.reorder([1, 1, 0])
    assert_same(cache.keys.dequantize(), before[[1, 1, 0]])
    cache.crop(0)
    rows = randn(3, 2, 5, 64)
    cache.append(rows, rows)
    assert relative_error(cache.keys.dequantize(), rows) < 0.01


def test_a_hidden_nan_among_the_first_keys_spoils_no_other():
    key, query = randn(1, 1, 9, 64), randn(1, 1, 1, 64)
    visible = torch.arange(9) > 1
    expected = dense_attention(query, key, key, visible)
    key[:, :, 0], key[:, :, 1] = torch.nan, torch.inf
    cache = tq.KVCache(1, 1, 64)
    cache.append(key, key)
    assert relative_error(cache.attend(query, attn_mask=visible), expected) < 0.02
