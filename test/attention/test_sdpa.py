"""tq.scaled_dot_product_attention and tq.nn.Attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_near,
    assert_same,
    band,
    dense_attention,
    every_dtype,
    every_kv_format,
    needs_cuda,
    reloaded,
    stored,
)
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torchqkern as tq
from torchqkern._formats import KV
from torchqkern.cli import _check

sdpa = tq.scaled_dot_product_attention
randn = torch.randn


def assert_attends(actual, expected):
    assert_near(
        actual, expected, slack=_check.BF16_ATTENTION_SLACK if actual.dtype == torch.bfloat16 else 1
    )


def torch_sdpa(*args, **options):
    """In float64, by its plainest kernel."""
    args = [x.double() if x is not None and x.is_floating_point() else x for x in args]
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def qkv(queries=5, keys=9, heads=4, kv_heads=4, dim=32, dtype=torch.float32):
    shapes = (2, heads, queries, dim), (2, kv_heads, keys, dim), (2, kv_heads, keys, dim)
    return [randn(shape).to(dtype) for shape in shapes]


@pytest.fixture(scope="module")
def op_info():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_matches_torch_on_its_opinfo_samples(op_info, dtype, isa):
    samples = list(op_info.sample_inputs("cpu", dtype, requires_grad=True))
    assert any(sample.kwargs["dropout_p"] for sample in samples)
    for sample in samples:
        inputs = sample.input, *sample.args
        leaves = [x for x in (*inputs, sample.kwargs.get("attn_mask")) if x is not None]
        results = []
        for function in (sdpa, F.scaled_dot_product_attention):
            torch.manual_seed(1)  # dropout draws the same numbers
            with sdpa_kernel(SDPBackend.MATH):
                y = function(*inputs, **sample.kwargs)
            results.append([y, *torch.autograd.grad(y, leaves, torch.ones_like(y))])
        for ours, theirs in zip(*results, strict=True):
            assert ours.dtype == dtype
            assert_near(ours, theirs, slack=4)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((3,), (), (), None, False),
        ((6,), (2,), (2,), (6,), True),
        ((2, 3), (2, 3), (2, 3), (2, 1), False),
        ((3,), (2, 3), (2, 3), (3,), False),
        ((2, 3), (1, 1), (1, 1), (), False),
        ((2, 1), (2, 3), (2, 3), (1, 3), False),
        ((1, 3), (1, 3), (2, 1), None, False),
        ((2, 1), (2, 1), (1, 3), None, False),
        ((2, 8), (2, 2), (2, 2), (2, 8), True),
        ((2, 12), (1, 2), (2, 3), None, True),
        ((2, 8), (2, 1), (2, 4), None, True),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (2, 3, 1), True),
        ((2, 3, 4), (3, 4), (3, 4), (2, 1, 1), False),
        ((2, 1, 4), (1, 3, 4), (4,), (3, 4), False),
        ((2, 1, 2, 3), (2, 2, 1, 3), (2, 1, 3), (), False),
        ((0, 3), (1, 3), (1, 3), (), False),
        ((2, 0, 3), (2, 1, 3), (3,), (2, 1, 3), False),
    ],
)
def test_it_broadcasts_as_torch_does(query, key, value, mask, enable_gqa):
    inputs = [randn(*query, 5, 8), randn(*key, 7, 8), randn(*value, 7, 3)]
    inputs = [x.requires_grad_() for x in inputs + ([] if mask is None else [randn(*mask, 5, 7)])]
    y, expected = sdpa(*inputs, enable_gqa=enable_gqa), torch_sdpa(*inputs, enable_gqa=enable_gqa)
    assert y.shape == expected.shape
    if y.numel():
        assert_near(y, expected)
        grad = torch.randn_like(y)
        grads = (torch.autograd.grad(out, inputs, grad) for out in (y, expected))
        for ours, theirs in zip(*grads, strict=True):
            assert_near(ours, theirs)


@pytest.mark.parametrize("shape", [(9,), (5, 1), (1, 9), (4, 1, 9), (2, 1, 5, 9), (2, 4, 5, 9)])
@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.parametrize("is_causal", [True, False])
def test_masks(shape, is_bool, is_causal):
    inputs, mask = qkv(), randn(shape) > -0.5 if is_bool else randn(shape)
    visible = mask
    if is_causal:
        causal = band(5, 9, newest=False)
        visible = mask & causal if is_bool else torch.where(causal, mask, -torch.inf)
    assert_near(sdpa(*inputs, mask, is_causal=is_causal), dense_attention(*inputs, visible))


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0), (0, 0)])
def test_empty_sequences(queries, keys):
    inputs = [x.requires_grad_() for x in qkv(queries, keys)]
    y = sdpa(*inputs, is_causal=True)
    assert_same(y, torch.zeros(2, 4, queries, 32))
    for x, grad in zip(inputs, torch.autograd.grad(y.sum(), inputs), strict=True):
        assert_same(grad, torch.zeros_like(x))


def test_strided_inputs_give_the_contiguous_result():
    query = randn(2, 5, 4, 32).transpose(1, 2)
    key = randn(2, 4, 32, 18).mT[:, :, ::2]
    value = randn(1, 1, 9, 64)[..., ::2].expand(2, 4, 9, 32)
    mask = randn(9, 5).T
    inputs = query, key, value, mask
    assert_same(sdpa(*inputs), sdpa(*(x.contiguous() for x in inputs)))


@every_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 5.0},
        {"softcap": 0, "scale": -0.3},
        {"sinks": True},
        {"softcap": 2, "sinks": True, "window": 17, "scale": 1.0},
    ],
    ids=str,
)
def test_softcap_window_and_sinks(options, dtype, isa):
    inputs = qkv(70, 150, heads=6, kv_heads=2, dim=40, dtype=dtype)
    options = options | ({"sinks": 3 * randn(6)} if "sinks" in options else {})
    y = sdpa(*inputs, causal_lower_right(70, 150), enable_gqa=True, **options)
    visible = band(70, 150, options.pop("window", None))
    assert y.dtype == dtype
    assert_attends(y, dense_attention(*inputs, visible, **options))


def test_a_window_aligns_as_the_causal_mask_does():
    inputs = qkv(5, 9)
    first = dense_attention(*inputs, band(5, 9, 3, newest=False))
    assert_near(sdpa(*inputs, is_causal=True, window=3), first)
    assert_near(sdpa(*inputs, causal_upper_left(5, 9), window=3), first)
    square = qkv(9, 9)
    assert_near(sdpa(*square, window=3), dense_attention(*square, band(9, 9, 3)))


@pytest.mark.parametrize("dim", [1, 7, 576])
def test_head_sizes(dim):
    inputs = qkv(dim=dim)
    assert_near(sdpa(*inputs), dense_attention(*inputs))


@every_kv_format
def test_quantized_weights_serve_as_keys_and_values(format):
    query, key, value = qkv(keys=21, kv_heads=2, dim=64)
    key, value = stored(key, format), stored(value[:1], format)
    y = sdpa(query, key, value, enable_gqa=True)
    assert_near(y, dense_attention(query, key, value))
    if isinstance(key, tq.QuantTensor):
        assert_same(F.scaled_dot_product_attention(query, key, value, enable_gqa=True), y)


def test_float64_keeps_its_precision():
    query, key, value = qkv(kv_heads=2, dtype=torch.float64)
    options = {"softcap": 2.0, "sinks": randn(4, dtype=torch.float64)}
    for keys in (key, tq.quantize(key.float(), "q5_1")):
        y = sdpa(query, keys, value, causal_lower_right(5, 9), enable_gqa=True, window=3, **options)
        expected = dense_attention(query, keys, value, band(5, 9, 3), **options)
        torch.testing.assert_close(y, expected, rtol=1e-12, atol=1e-12)


def test_dropout_zeroes_and_rescales_the_weights():
    query, key, _ = qkv(64, 32)
    identity = torch.eye(32).expand(2, 4, 32, 32)
    options = {"softcap": 2.0, "sinks": randn(4)}
    weights = sdpa(query, key, identity, **options)
    dropped = sdpa(query, key, identity, dropout_p=0.25, **options)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert_near(dropped, weights * (dropped != 0) / 0.75)
    assert not sdpa(query, key, identity, dropout_p=1.0).any()


@pytest.mark.parametrize("dropout_p", [0.0, 1e-12])
def test_autocast(dropout_p):
    inputs = [x.requires_grad_() for x in qkv()]
    with torch.autocast("cpu", torch.bfloat16):
        y = sdpa(*inputs, randn(5, 9) * 0, dropout_p)
        grads = torch.autograd.grad(y.sum(), inputs)
    assert y.dtype == torch.bfloat16
    expected = dense_attention(*inputs)
    assert_attends(y, expected)
    for ours, theirs in zip(grads, torch.autograd.grad(expected.sum(), inputs), strict=True):
        assert ours.dtype == torch.float32
        assert_near(ours.bfloat16(), theirs, slack=2.5)


def test_meta_tensors_give_the_shape():
    y = sdpa(*(torch.empty(2, 4, n, d, device="meta") for n, d in [(5, 8), (9, 8), (9, 3)]))
    assert (y.shape, y.device.type) == ((2, 4, 5, 3), "meta")


def test_the_module_holds_its_options_and_drops_out_only_in_training():
    options = {"is_causal": True, "scale": 0.5, "enable_gqa": True, "softcap": 3.0, "window": 4}
    module = tq.nn.Attention(dropout_p=0.5, sinks=randn(4), **options)
    inputs, mask = qkv(kv_heads=2), randn(5, 9)
    expected = sdpa(*inputs, mask, sinks=module.sinks, **options)
    assert not torch.allclose(module(*inputs, mask), expected)
    assert_same(reloaded(module.eval(), weights_only=False)(*inputs, mask), expected)
    module(*inputs).sum().backward()
    assert list(module.state_dict()) == ["sinks"] and module.sinks.grad.all()
    assert repr(tq.nn.Attention(softcap=50.0, sinks=randn(4))) == "Attention(softcap=50.0, sinks=4)"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": [1.0]}, "query must be a torch.Tensor"),
        ({"query": randn(32)}, r"query must have shape \(\.\.\., positions"),
        ({"query": tq.quantize(randn(2, 4, 5, 32), "q8_0")}, "query is already quantized"),
        ({"query": randn(2, 4, 5, 16)}, "query must have the head size of the keys, 32; got 16"),
        ({"query": randn(3, 4, 5, 32)}, "key must broadcast"),
        ({"query": randn(2, 8, 5, 32)}, "unless enable_gqa=True"),
        ({"query": randn(2, 6, 5, 32), "enable_gqa": True}, "must divide that of query"),
        ({"key": torch.ones(2, 4, 9, 32, dtype=torch.uint8)}, "key must be float32"),
        ({"key": randn(2, 4, 9, 32).double()}, "query must be float64 if key or value is"),
        ({"key": tq.quantize(randn(2, 4, 9, 32), "fp6")}, "quantized key must be in one of q8_0"),
        ({"value": randn(2, 4, 8, 32)}, "value"),
        ({"value": randn(2, 4, 8, 32), "dropout_p": 0.1}, "key and value must agree"),
        ({"attn_mask": randn(5, 8)}, "mask"),
        ({"attn_mask": randn(3, 2, 4, 5, 9), "dropout_p": 0.1}, "mask must broadcast"),
        ({"attn_mask": torch.ones(5, 9, dtype=torch.int64)}, "mask"),
        ({"attn_mask": causal_lower_right(5, 8)}, "causal bias for 5 queries and 9 keys"),
        ({"attn_mask": causal_lower_right(5, 9), "is_causal": True}, "is_causal must be False"),
        ({"dropout_p": -0.1}, "dropout_p must be from 0 to 1"),
        ({"dropout_p": None}, "dropout_p must be a number, got NoneType"),
        ({"softcap": True}, "softcap must be a number, got bool"),
        ({"scale": randn((), requires_grad=True)}, "scale must be a number, got a tensor that"),
        ({"query": randn(32), "window": 3}, "query must have shape"),
        ({"sinks": torch.ones(4).long(), "dropout_p": 0.1}, "sinks must be float32"),
        ({"scale": math.nan}, "scale must be a finite number"),
        ({"softcap": -1.0}, "softcap must be finite and positive"),
        ({"window": 0, "is_causal": True}, "window must be at least 1"),
        ({"window": 2.5, "is_causal": True}, "window must be an integer"),
        ({"window": 3}, "window needs to know where 5 queries stand among 9 keys"),
        ({"sinks": randn(3)}, "sinks"),
        ({"sinks": 1.0}, "sinks must be a torch.Tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("query", "key", "value"), qkv(), strict=True)) | change
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        sdpa(**arguments)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_device_without_a_kernel_is_an_error(dropout_p):
    with FakeTensorMode(), pytest.raises(ValueError, match="must be on cpu, cuda or mps, got xpu"):
        x = torch.empty(1, 2, 3, 8, device="xpu")
        sdpa(x, x, x, dropout_p=dropout_p)


@needs_cuda
def test_keys_on_another_device_are_an_error():
    query, key, value = qkv()
    with pytest.raises((RuntimeError, NotImplementedError), match=r"device|CUDA"):
        sdpa(query, key.cuda(), value.cuda())


def test_the_check_command_notices_a_dropped_softcap(monkeypatch):
    op = torch.ops.torchqkern.attention
    for name, fewer in {"GGML": (), "FPX": (), "KV": ("q8_0",)}.items():
        monkeypatch.setattr(_check, name, fewer)
    monkeypatch.setattr(
        torch.ops.torchqkern, "attention", lambda *args: op(*args[:8], 0.0, *args[9:])
    )
    results = _check.run(torch.device("cpu"))
    assert {result.name for result in results if result.failures} == {
        "attention",
        "attention by head size",
    }


def column(*values, dtype=torch.float32):
    """One head of size 1."""
    return torch.tensor(values, dtype=dtype).view(1, 1, -1, 1)


@pytest.mark.usefixtures("isa")
class TestCasesThatBrokeOtherLibraries:
    @every_dtype
    @pytest.mark.parametrize("dropout_p", [0.0, 1e-12])
    def test_rows_with_nothing_to_see_or_masked_by_the_minimum(self, dtype, dropout_p):
        inputs = column(0, dtype=dtype), column(0, 0, dtype=dtype), column(1, 3, dtype=dtype)
        for fill, expected in [(False, 0), (-math.inf, 0), (torch.finfo(dtype).min, 2)]:
            mask = torch.full((1, 2), fill, dtype=dtype if fill else torch.bool)
            assert sdpa(*inputs, mask, dropout_p).item() == expected

    @pytest.mark.parametrize("dropout_p", [0.0, 1e-12])
    def test_nan_in_a_hidden_key(self, dropout_p):
        mask = torch.tensor([True, False])
        assert sdpa(column(1), column(1, math.nan), column(7, 9), mask, dropout_p).item() == 7

    def test_nan_in_a_query_shows_in_its_row_alone(self):
        query, key, value = qkv(20, 20)
        query[1, 2, 3, 4] = math.nan
        rows = sdpa(query, key, value, softcap=5.0).isnan().any(-1)
        assert rows.nonzero().tolist() == [[1, 2, 3]]

    def test_causal_alignment(self):
        inputs = column(0, 0), column(0, 0, 0, 0, 0), column(1, 2, 3, 4, 5)
        assert_near(sdpa(*inputs, is_causal=True), column(1, 1.5))
        assert_near(sdpa(*inputs, causal_lower_right(2, 5)), column(2.5, 3))

    def test_softcap_is_applied_and_before_the_mask(self):
        inputs = column(1), column(100, 0), column(1, 0)
        assert sdpa(*inputs, softcap=1.0).item() == pytest.approx(0.7311, abs=1e-4)
        for mask in ([True, False], [0, -math.inf], [0, torch.finfo().min]):
            assert sdpa(*inputs, torch.tensor(mask), softcap=1.0).item() == 1

    @pytest.mark.parametrize("queries", [1, 40])
    def test_fp16_is_not_accumulated_in_fp16(self, queries):
        query, key = torch.zeros(1, 1, queries, 64).half(), randn(1, 1, 4096, 64).half()
        assert (sdpa(query, key, torch.full_like(key, 1000)) == 1000).all()

    @every_kv_format
    @pytest.mark.parametrize("dim", [80, 96, 192, 256])
    def test_head_sizes_with_a_quantized_cache(self, dim, format):
        cache = tq.KVCache(1, 2, dim, format, format, rotate=False)
        value = torch.tensor([1.0, 2.0]).view(1, 2, 1, 1).expand(1, 2, 5, dim)
        cache.append(randn(1, 2, 5, dim), value)
        y = cache.attend(randn(1, 2, 5, dim), softcap=50.0)
        torch.testing.assert_close(y, value, rtol=5e-3, atol=0)

    @every_kv_format
    def test_every_pairing_of_formats(self, format):
        query, key, value = qkv(3, 33, kv_heads=2, dim=64)
        for value_format in KV:
            cache = tq.KVCache(2, 2, 64, format, value_format, rotate=False)
            cache.append(key, value)
            expected = dense_attention(query, stored(key, format), stored(value, value_format))
            assert_near(sdpa(query, cache.keys, cache.values, enable_gqa=True), expected)

    @every_kv_format
    @pytest.mark.parametrize("size", [0, 1e-11, 1e-38])
    def test_scales_do_not_divide_by_zero(self, size, format):
        cache = tq.KVCache(1, 1, 64, format, format)
        rows = torch.full((1, 1, 3, 64), float(size))
        cache.append(rows, rows)
        assert cache.attend(randn(1, 1, 3, 64)).abs().max() <= 2 * size


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("value_dim", [8, 4])
def test_the_output_has_torchs_strides(order, value_dim):
    query = randn(2, 3, 5, 8).permute(order).contiguous().movedim((0, 1, 2, 3), order)
    operands = query.requires_grad_(), randn(2, 3, 7, 8), randn(2, 3, 7, value_dim)
    got = tq.scaled_dot_product_attention(*operands)
    expected = F.scaled_dot_product_attention(*operands)
    assert got.stride() == expected.stride()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), query) for y in (got, expected)))


@pytest.mark.parametrize("dims", [(640, 32), (32, 577)])
def test_a_head_too_large_for_the_kernels_runs_in_plain_torch(dims):
    operands = randn(2, 3, 5, dims[0]), randn(2, 3, 7, dims[0]), randn(2, 3, 7, dims[1])
    with pytest.warns(UserWarning, match="head sizes up to 576"):
        got = tq.scaled_dot_product_attention(*operands, is_causal=True)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(*operands, is_causal=True))
