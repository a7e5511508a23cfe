"""The ops on one weight, on Metal."""

import pytest
import torch
import torch.nn.functional as F
from metal_support import ops, some_formats
from support import (
    DTYPES,
    assert_near,
    assert_same,
    both_kinds,
    error_of,
    every_dtype,
    every_format,
    random_canonical,
    random_weight,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import lookup

pytestmark = pytest.mark.usefixtures("metal")


def ragged(format, least):
    return least + -least % lookup(format).block


@every_format
def test_rows_decode_exactly(format):
    k = ragged(format, 291)
    data, scales = random_canonical(format, 2, 19, k)
    packed = ops.pack(data, format, k)
    assert_same(ops.unpack(packed, format, 19, k), data)
    for dtype, index_dtype in zip(DTYPES, [torch.int32, torch.int64] * 2, strict=False):
        expected = reference.dequantize(data, scales, format, k, dtype)
        assert_same(ops.dequantize(packed, scales, format, 19, k, dtype), expected)
        ids = torch.tensor([[18, 0], [7, 7]], dtype=index_dtype).T
        assert_same(
            ops.embedding(ids, packed[1], scales[1], format, 19, k, dtype), expected[1][ids]
        )


@every_format
@pytest.mark.parametrize("tokens", [1, 11], ids=["matvec", "matmul"])
def test_every_format(format, tokens):
    weight, values = random_weight(format, 19, ragged(format, 1093 if tokens == 1 else 291))
    x, bias = torch.randn(tokens, weight.shape[1]), torch.randn(19)
    assert_near(tq.linear(x, weight, bias), x.double() @ values.T + bias)


@every_dtype
@pytest.mark.parametrize("leading", [(), (2, 3), (9,), (7, 10)], ids=str)
def test_every_dtype_on_every_kernel(dtype, leading):
    weight, values = random_weight("q4_k", 70, 256)
    x, bias = torch.randn(*leading, 256).to(dtype), torch.randn(70).to(dtype)
    y = F.linear(x, weight, bias)
    assert y.dtype == dtype
    assert_near(y, x.double() @ values.T + bias)


def test_a_stack_of_any_rank_and_at_an_odd_address():
    data, scales = random_canonical("q4_1", 2, 1, 3, 2, 5, 32)
    packed = ops.pack(data, "q4_1", 32)
    shifted = F.pad(packed.flatten(), (1, 0))[1:].view(packed.shape)
    values = ops.dequantize(shifted, scales, "q4_1", 5, 32, torch.float32)
    assert_same(values, reference.dequantize(data, scales, "q4_1", 32))


def test_every_scale_of_mxfp4():
    data = torch.full((253, 17), 0x7A, dtype=torch.uint8)
    data[:, 0] = torch.arange(2, 255)  # the two below are subnormal, which a GPU may flush
    expected = reference.dequantize(data, torch.empty(0), "mxfp4", 32)
    assert_same(tq.QuantTensor.from_ggml(data, "mxfp4").dequantize(), expected)


@both_kinds
def test_an_id_outside_the_matrix_gives_nan(format):
    weight, values = random_weight(format, 5, 32)
    rows = F.embedding(torch.tensor([5, 4, -1, 2**32]), weight)
    assert_same(rows[1], values[4].float())
    assert rows[[0, 2, 3]].isnan().all()


@both_kinds
def test_empty_sizes(format):
    for tokens, n, k in [(0, 5, 32), (3, 0, 32), (1, 5, 0), (9, 5, 0)]:
        weight, bias = tq.quantize(torch.ones(n, k), format), torch.randn(n)
        assert weight.dequantize().shape == (n, k)
        assert_same(tq.linear(torch.ones(tokens, k), weight, bias), bias.expand(tokens, n))


@some_formats
@pytest.mark.parametrize("tokens", [3, 10])
def test_a_nan_or_infinity_stays_in_its_row(format, tokens):
    weight, _ = random_weight(format, 5, ragged(format, 33))
    x = torch.randn(tokens, weight.shape[1])
    clean = tq.linear(x, weight)
    x[0, -1], x[2, 0] = torch.nan, torch.inf
    y = tq.linear(x, weight)
    assert not y[[0, 2]].isfinite().any()
    assert_same((y[1], y[3:]), (clean[1], clean[3:]))


def test_the_gradient_flows_to_x():
    weight, values = random_weight("q8_0", 21, 64)
    x = torch.randn(1, 64, requires_grad=True)
    tq.linear(x, weight).sum().backward()
    assert_near(x.grad, values.sum(0, keepdim=True))


def test_int8_activations_are_an_error():
    error = error_of(tq.linear, torch.ones(32), random_weight("q8_0", 4, 32)[0], activations="int8")
    assert error == "RuntimeError: activations must be 'float' or None on MPS, got 'int8'"


# Faults that users have reported in other libraries.


@pytest.mark.parametrize("format", ["q8_0", "fp6_e3m2"])
@pytest.mark.parametrize("k", [32, 96, 544])
def test_ragged_sizes_and_short_rows(format, k):
    for n in (1, 33, 257):
        weight = tq.quantize(torch.ones(n, k), format)
        for tokens in (1, 8, 9, 17):
            y = tq.linear(torch.ones(tokens, k), weight)
            torch.testing.assert_close(y, torch.full((tokens, n), float(k)), rtol=1e-3, atol=0)


def test_nothing_is_read_past_the_last_row():
    """The emulator puts a guard page after every buffer."""
    y = tq.linear(torch.ones(9, 128), tq.quantize(torch.ones(4, 128), "q8_0"))
    torch.testing.assert_close(y, torch.full((9, 4), 128.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:64, :9].T,
        lambda t: t[1:19:2, 3:67],
        lambda t: t[:1, :64].expand(9, 64),
        lambda t: t.flatten()[1 : 1 + 9 * 64].view(9, 64),
    ],
    ids=["transposed", "sliced", "expanded", "unaligned"],
)
def test_strided_input_gives_the_contiguous_result(view):
    w, x = (view(torch.randn(64, 128)) for _ in range(2))
    dense = [t.clone(memory_format=torch.contiguous_format) for t in (x, w, x[:, 0])]
    expected = tq.linear(dense[0], tq.quantize(dense[1], "q8_0"), dense[2])
    weight = tq.quantize(w, "q8_0")
    assert_near(tq.linear(x, weight, x[:, 0]), expected)
    assert_same(ops.pack(weight.to_ggml().T.contiguous().T, "q8_0", 64), weight._packed)


@pytest.mark.parametrize("format", ["q4_1", "q4_k"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_block_sums_are_not_kept_in_fp16(format, tokens):
    weight = tq.quantize(torch.full((4, 256), 2.0**-6), format)
    for value in (4096.0, 1e7):
        y = tq.linear(torch.full((tokens, 256), value), weight)
        torch.testing.assert_close(y, torch.full((tokens, 4), 4 * value), rtol=1e-2, atol=0)


@some_formats
def test_tiny_rows_do_not_divide_by_zero(format):
    rows = torch.tensor([0, 1e-11, 1e-38, 1])[:, None].repeat(1, 256)
    weight, bias = tq.quantize(rows, format), torch.randn(4)
    for x in (rows, rows.repeat(3, 1)):
        y = tq.linear(x, weight, bias)
        assert y.isfinite().all()
        assert_same(y[:, 0], bias[0].expand(len(x)))


@pytest.mark.parametrize(("code", "value", "expected"), [(127, 127, 516128), (-128, -127, 520192)])
def test_extreme_codes_do_not_saturate(code, value, expected):
    block = torch.tensor([[0x00, 0x3C] + [code % 256] * 32], dtype=torch.uint8)  # a scale of 1
    weight = tq.QuantTensor.from_ggml(block, "q8_0")
    for tokens in (1, 9):
        assert (tq.linear(torch.full((tokens, 32), float(value)), weight) == expected).all()


def test_weights_beyond_fp16_multiply_fp16_activations():
    weight = tq.quantize(torch.full((4, 256), 1e6), "q4_k")
    x = torch.full((9, 256), 1e-4, dtype=torch.float16)
    assert_near(tq.linear(x, weight), x.double() @ weight.dequantize().double().T)
