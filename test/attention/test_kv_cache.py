"""tq.KVCache, and the QuantTensors that it gives."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_near,
    assert_same,
    band,
    dense_attention,
    every_dtype,
    every_kv_format,
    stored,
)
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

import torchqkern as tq
from torchqkern.cli._check import relative_error

randn = torch.randn


def filled(positions=9, dim=64, *formats, **options):
    cache = tq.KVCache(2, 2, dim, *formats, **options)
    cache.append(randn(2, 2, positions, dim), randn(2, 2, positions, dim))
    return cache


@every_kv_format
def test_appending_in_pieces_stores_what_quantize_does(format, isa):
    key, value = randn(2, 20, 2, 64).transpose(1, 2), randn(2, 2, 20, 96)
    cache = tq.KVCache(2, 2, 64, format, format, value_dim=96, rotate=False)
    for pieces in zip(*(x.split([7, 1, 0, 1, 11], 2) for x in (key, value)), strict=True):
        cache.append(*pieces)
    assert len(cache) == 20
    for held, given_ in ((cache.keys, key), (cache.values, value)):
        assert_same(held.dequantize(), stored(given_, format).dequantize())


@every_dtype
@pytest.mark.parametrize("rotate", [False, True, "keys", "values"])
@pytest.mark.parametrize("dim", [80, 128])
def test_attend_is_causal_attention_on_the_stored_values(dim, rotate, dtype):
    cache = tq.KVCache(2, 2, dim, "q5_1", "q4_0", rotate=rotate)
    key, value, query = (randn(2, h, n, dim).to(dtype) for h, n in [(2, 40), (2, 40), (6, 5)])
    cache.append(key, value)
    assert (cache.keys.shape, cache.keys.dtype) == (key.shape, dtype)
    assert relative_error(cache.keys.dequantize(), key) < 0.05
    assert relative_error(cache.values.dequantize(), value) < 0.1

    options = {"scale": 0.1, "softcap": 3.0, "sinks": randn(6)}
    padding = torch.arange(40) >= torch.tensor([0, 30]).view(2, 1, 1, 1)
    y = cache.attend(query, attn_mask=padding, window=12, **options)
    expected = dense_attention(
        query, cache.keys, cache.values, band(5, 40, 12) & padding, **options
    )
    assert y.dtype == dtype and y.is_contiguous()
    assert_near(y, expected, slack=2.5)
    same = tq.scaled_dot_product_attention(
        query, cache.keys, cache.values, causal_lower_right(5, 40), enable_gqa=True
    )
    assert_same(same, cache.attend(query))


def test_rotation_spreads_an_outlier_channel():
    key = randn(2, 2, 50, 128)
    key[..., ::32] *= 10
    errors = []
    for rotate in (False, True):
        cache = tq.KVCache(2, 2, 128, "q4_0", "f16", rotate=rotate)
        cache.append(key, key)
        errors.append(relative_error(cache.keys.dequantize(), key))
    assert errors[1] < 0.7 * errors[0]


def test_rotation_does_not_overflow_fp16():
    rows = torch.full((1, 1, 3, 256), 20000, dtype=torch.float16)
    cache = tq.KVCache(1, 1, 256, rotate=True)
    cache.append(rows, rows)
    assert_near(cache.attend(rows), rows, slack=4)


@pytest.mark.parametrize("shape", [(2, 4, 1, 64), (3, 2, 4, 1, 64)])
def test_the_kernel_reads_the_rows_where_they_lie(shape):
    cache, pointers = filled(9, 64, "q4_0", "bf16", capacity=32), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.torchqkern.attention.default:
                pointers.append([x.data_ptr() for x in args[1:3]])
            return func(*args, **kwargs or {})

    with Spy():
        cache.attend(randn(2, 4, 1, 64))
        tq.scaled_dot_product_attention(randn(shape), cache.keys, cache.values, enable_gqa=True)
    buffers = cache._rows.pool.key_rows, cache._rows.pool.value_rows
    assert len(pointers) > 1
    assert all(pair == [buffer.data_ptr() for buffer in buffers] for pair in pointers)


@pytest.mark.parametrize("window", [None, 1, 50])
def test_appends_copy_a_constant_number_of_rows_each(window):
    cache, row, copied = tq.KVCache(1, 1, 32, window=window), randn(1, 1, 1, 32), 0
    for _ in range(1000):
        before = cache._rows.pool
        cache.append(row, row)
        held = cache.keys.shape[2]
        copied += (held - 1) * (cache._rows.pool is not before)
        assert 2 * 34 * held <= cache.nbytes <= 1.5 * 2 * 34 * held
    assert copied <= 3 * 1000
    assert (len(cache), cache.start, held) == (1000, 1000 - held, window or 1000)


def test_a_window_gives_back_the_memory_of_a_long_prompt():
    cache = filled(1000, window=16)
    prompt_bytes = cache.nbytes
    cache.append(randn(2, 2, 1, 64), randn(2, 2, 1, 64))
    assert cache.nbytes <= prompt_bytes * 24 / 1000


def test_a_reserved_capacity_is_never_moved():
    cache = tq.KVCache(2, 2, 64, capacity=30)
    pool = cache._rows.pool
    for _ in range(3):
        cache.append(randn(2, 2, 10, 64), randn(2, 2, 10, 64))
    assert cache._rows.pool is pool and cache.nbytes == 2 * 2 * 2 * 30 * 68


_STEPS = st.one_of(
    st.tuples(st.just("append"), st.integers(1, 20)),
    st.tuples(st.just("append"), st.just(1)),
    st.tuples(st.just("crop"), st.integers(-6, 3)),
    st.tuples(st.just("reorder"), st.lists(st.integers(0, 5), min_size=1, max_size=3)),
)


@settings(max_examples=60)
@given(st.sampled_from([None, 1, 2, 7]), st.lists(_STEPS, min_size=5, max_size=25))
def test_any_history_agrees_with_plain_tensors(window, steps):
    cache, history = tq.KVCache(2, 1, 4, "f32", "f32", window=window), randn(2, 1, 0, 4)
    last_append = 0
    for step, argument in steps:
        if step == "append":
            rows = randn(len(history), 1, argument, 4)
            cache.append(rows, -rows)
            last_append, history = history.shape[2], torch.cat([history, rows], 2)
            visible = band(argument, len(cache), window)
            assert_near(cache.attend(rows), dense_attention(rows, history, -history, visible))
        elif step == "reorder":
            order = [i % len(history) for i in argument]
            cache.reorder(order)
            history = history[order]
        elif abs(argument) <= len(cache):
            try:
                cache.crop(argument)
                history = history[:, :, :argument]
            except ValueError:
                assert window and 0 < history[:, :, :argument].shape[2] < last_append
        assert len(cache) == history.shape[2]
        assert_same(cache.keys, history[:, :, cache.start :])
        assert_same(cache.values, -history[:, :, cache.start :])


def test_views_outlast_appends_and_reorders():
    cache = filled(window=4)
    keys = cache.keys
    before = keys.dequantize()
    cache.reorder(torch.tensor([1, 0]))
    assert_same(cache.keys.dequantize(), before.flip(0))
    cache.append(randn(2, 2, 30, 64), randn(2, 2, 30, 64))
    assert_same(keys.dequantize(), before)


def test_copies_are_independent():
    cache, query = filled(9, 80, "q4_0", rotate=True, capacity=16), randn(2, 2, 1, 80)
    expected = cache.attend(query)
    copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    cache.crop(0)
    cache.append(randn(2, 2, 9, 80), randn(2, 2, 9, 80))
    for other in copies:
        assert_same(other.attend(query), expected)


def test_grad_modes_mix():
    with torch.inference_mode():
        cache = filled(capacity=12)
    cache.append(randn(2, 2, 1, 64), randn(2, 2, 1, 64))
    cache.attend(randn(2, 2, 1, 64, requires_grad=True)).sum().backward()
    with torch.inference_mode():
        cache.reorder([1, 0])
        cache.crop(-1)
    with pytest.warns(UserWarning, match="no gradient flows to keys and values"):
        cache.append(randn(2, 2, 9, 64, requires_grad=True), randn(2, 2, 9, 64))
    assert len(cache) == 18 and not cache.attend(randn(2, 2, 1, 64)).requires_grad


def test_keys_are_a_quant_tensor():
    keys = filled(9, 64, "Q4_1", capacity=16, rotate=False).keys
    values = keys.dequantize()
    assert isinstance(keys, tq.QuantTensor)
    assert (keys.format, keys.nbytes) == ("q4_1", 2 * 2 * 9 * 40)
    assert repr(keys).startswith("QuantTensor(format='q4_1', shape=(2, 2, 9, 64)")
    assert_same(tq.QuantTensor.from_ggml(keys.to_ggml(), "q4_1").dequantize(), values)
    for change in [
        lambda x: x[1, :, 2:7:2],
        lambda x: x[..., -3:, :],
        lambda x: x.index_select(-4, torch.tensor([1, 1, 0])),
        lambda x: x.detach().clone().contiguous(),
        lambda x: copy.deepcopy(x).data,
        lambda x: x.to("cpu", torch.bfloat16),
    ]:
        assert_same(change(keys).dequantize(), change(values))
        with torch.inference_mode():
            assert_same(change(keys).dequantize(), change(values))
    assert_same(torch.empty(keys.shape).copy_(keys), values)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda keys: keys + 1,
        lambda keys: keys.zero_(),
        lambda keys: keys.copy_(randn(keys.shape)),
        lambda keys: setattr(keys, "data", keys),
        lambda keys: keys[..., :32],
        lambda keys: randn(1, 64) @ keys.mT,
        lambda keys: torch.nn.functional.linear(randn(64), keys[0, 0]),
        lambda keys: torch.cat([randn(keys.shape), keys]),
        pickle.dumps,
    ],
)
def test_what_keys_cannot_do_is_an_error(misuse):
    with pytest.raises(NotImplementedError, match="call dequantize"):
        misuse(filled().keys)


def test_formats_may_be_ggml_type_numbers():
    types = pytest.importorskip("gguf").GGMLQuantizationType
    for name in ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]:
        number = types[name.upper()]
        cache = tq.KVCache(1, 1, 32, number, int(number))
        assert (cache.key_format, cache.value_format) == (name, name)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: tq.KVCache(1, 1, 64, 4), r"key_format must be .* q4_0 \(2\).*write 'q4_0'"),
        (lambda c: tq.KVCache(1, 1, 64, 8, "q4_k"), "value_format must be one of"),
        (lambda c: tq.KVCache(1, 1, 64, True), "key_format must be one of"),
        (lambda c: tq.KVCache(1, 1, 577), "head_dim must be from 1 to 576"),
        (lambda c: tq.KVCache(1, 0, 64), "kv_heads must be at least 1"),
        (lambda c: tq.KVCache(1.0, 1, 64), "batch must be an integer"),
        (lambda c: tq.KVCache(1, 1, 64, window=0), "window must be at least 1"),
        (lambda c: tq.KVCache(1, 1, 64, rotate="yes"), "rotate must be True, False"),
        (lambda c: tq.KVCache(1, 1, 64, "f16", rotate="keys"), "needs a quantized format"),
        (lambda c: c.append(randn(2, 2, 1, 64), randn(2, 2, 2, 64)), "must have shapes"),
        (lambda c: c.append(randn(2, 1, 64), randn(2, 1, 64)), "must have shapes"),
        (lambda c: c.append(c.keys, c.values), "key is already quantized"),
        (lambda c: c.append(randn(2, 2, 1, 64), randn(2, 2, 1, 64).double()), "value must be"),
        (lambda c: c.attend(randn(2, 2, 64)), "query must have shape"),
        (lambda c: c.attend(randn(2, 2, 1, 32)), "head size of the keys"),
        (lambda c: c.attend(randn(2, 3, 1, 64)), "heads"),
        (lambda c: c.attend(randn(2, 2, 3, 64)), "query must have at most 2 positions"),
        (lambda c: c.attend(randn(2, 2, 1, 64), window=5), "window must be from 1 to 4"),
        (lambda c: filled().attend(randn(2, 2, 10, 64)), "query must have at most 9 positions"),
        (lambda c: c.attend(randn(2, 2, 1, 64), attn_mask=causal_lower_right(1, 5)), "causal bias"),
        (lambda c: c.attend(randn(2, 2, 1, 64), sinks=[0.0, 0.0]), "sinks must be a torch.Tensor"),
        (lambda c: c.crop(12), "length must be from -11 to 11"),
        (lambda c: c.crop(-3), "length must be 0 or at least 9, got 8"),
        (lambda c: c.reorder([0, 2]), "indices must be from 0 to 1, got 2"),
        (lambda c: c.reorder([True, False]), "indices must be a list or a 1-D tensor of integers"),
        (lambda c: filled(9, 80).keys.to_ggml(), "neither pads nor rotates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_leave_the_cache_as_it_was(misuse, message):
    cache, query = filled(window=4), randn(2, 2, 2, 64)
    cache.append(query, query)
    before = cache.attend(query)
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        misuse(cache)
    assert len(cache) == 11
    assert_same(cache.attend(query), before)


def test_rows_on_another_device_are_an_error():
    cache = filled()
    with FakeTensorMode():
        rows = torch.empty(2, 2, 1, 64, device="cuda")
    with pytest.raises(ValueError, match="key must be on the cache's device, cpu; got cuda"):
        cache.append(rows, rows)


def test_a_cache_grows_and_attends_on_its_own_device():
    rows = torch.empty(2, 2, 5, 80, device="meta")
    cache = tq.KVCache(2, 2, 80, rotate=True, device="meta")
    pool = tq.PagedKVCache(2, 80, max_bytes=1 << 16, device="meta")
    for _ in range(3):
        cache.append(rows, rows)
        pool.append([0, 1], rows[:, :, 0], rows[:, :, 0])
    cache.reorder([1, 0])
    results = cache.attend(rows), cache.keys, pool.attend([0, 1], rows[:, :, 0]), *pool.gather(0)
    assert {x.device for x in (cache, pool, *results)} == {rows.device}
    with pytest.raises(ValueError, match="a cache must be on cpu, cuda or mps, got xpu"):
        tq.KVCache(2, 2, 80, device="xpu")
