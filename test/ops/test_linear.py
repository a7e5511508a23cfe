"""linear on every back end, against the reference."""

import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from backends import cpu_only, large, only, swept_encoded_formats, swept_formats
from hypothesis import HealthCheck, given, settings
from support import (
    assert_near,
    assert_same,
    before_guard_page,
    both_kinds,
    both_modes,
    error_of,
    every_dtype,
    every_encoded_format,
    every_format,
    ragged_width,
    random_weight,
    sample_weight,
    threads,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._backends import cuda
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import lookup

ops = torch.ops.torchqkern


def assert_multiplies(weight, values, leading, dtype, activations):
    """The error of rounding a few tokens to int8 is luck, so those are numbers that it keeps."""
    x, bias = torch.randn(*leading, weight.shape[1]), torch.randn(len(weight)).to(dtype)
    if is_exact := activations == "int8" and x.shape[:-1].numel() < 16:
        x = (x * 32).round().clamp(-127, 127) / 32
        x[..., ::32] = 127 / 32
    x = x.to(dtype)
    y = tq.linear(x, weight, bias, activations=activations)
    assert y.dtype == dtype
    expected = x.double() @ values.T + bias
    if is_exact and dtype == torch.float32 and cuda.runs(x):  # which rounds weights to FP16 too
        assert_near(y, expected, "int8", slack=0.1)
    else:
        assert_near(y, expected, "float" if is_exact else activations)


@every_format
@both_modes
def test_every_format_decodes_and_prefills(format, activations, backend):
    """A row of 1093 is past one cache block of columns, and one turn of any kernel's loop."""
    for tokens, least in [(1, 1093), (19, backend.pick(1093, 291))]:
        weight, values = random_weight(format, 19, ragged_width(format, least))
        assert_multiplies(weight, values, (tokens,), torch.float32, activations)


@swept_formats
@both_modes
@every_dtype
def test_linear_matches_the_reference(format, activations, dtype, backend):
    rows, least = backend.pick((211, 1093), (70, 225))
    weight, values = random_weight(format, rows, ragged_width(format, least))
    is_swept = dtype == torch.float32 or (format, activations) == ("q4_k", "float")
    for tokens in backend.token_counts if is_swept else (1, 19):
        assert_multiplies(weight, values, (tokens,), dtype, activations)


@pytest.mark.parametrize("leading", [(), (2, 3), (7, 10)], ids=str)
def test_any_leading_shape(leading, backend):
    assert_multiplies(*random_weight("q4_k", 70, 256), leading, torch.float32, "float")


def test_the_gradient_flows_to_x(backend):
    weight, values = random_weight("q8_0", 21, 64)
    x = torch.randn(1, 64, requires_grad=True)
    tq.linear(x, weight).sum().backward()
    assert_near(x.grad, values.sum(0, keepdim=True))


@only(lambda backend: "int8" not in backend.activations)
def test_int8_activations_are_an_error_where_there_are_none(backend):
    error = error_of(tq.linear, torch.ones(32), random_weight("q8_0", 4, 32)[0], activations="int8")
    assert error == "RuntimeError: activations must be 'float' or None on MPS, got 'int8'"


@large
@both_kinds
@both_modes
def test_a_long_prompt(format, activations, backend):
    weight, values = random_weight(format, 70, 4128)
    x = torch.randn(601, 4128)
    assert_near(tq.linear(x, weight, activations=activations), x.double() @ values.T, activations)


@large
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_shape_gives_the_exact_product(backend, data):
    """Activations are whole numbers with a 127 in each block, so int8 loses nothing either."""
    format = data.draw(st.sampled_from(backend.formats))
    block = lookup(format).block
    n, k = data.draw(st.integers(1, 70)), block * data.draw(st.integers(1, 800 // block))
    leading = data.draw(st.lists(st.integers(0, 6), max_size=3))
    activations = data.draw(st.sampled_from(backend.activations))
    torch.manual_seed(data.draw(st.integers(0, 999)))
    weight, values = random_weight(format, n, k)
    x = torch.randint(-127, 128, (*leading, k)).to(torch.float32)
    x[..., ::32] = 127
    bias = torch.randn(n) if data.draw(st.booleans()) else None
    y = tq.linear(x, weight, bias, activations=activations)
    expected = F.linear(x.double(), values, None if bias is None else bias.double())
    assert y.shape == expected.shape
    assert ((y - expected).abs() <= 2e-6 * (x.double().abs() @ values.abs().T) + 1e-6).all()


@pytest.mark.parametrize("format", ["q4_0", "q6_k", "fp6_e3m2"])
@both_modes
def test_results_do_not_depend_on_the_thread_count(format, activations, isa):
    weight, _ = random_weight(format, 530, 1024)
    inputs = [torch.randn(tokens, 1024) for tokens in (1, 5, 100)]
    results = []
    for count in (1, 2, 7):
        with threads(count):
            results.append([tq.linear(x, weight, activations=activations) for x in inputs])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@both_kinds
def test_bands_of_tiles_give_the_bits_of_single_tiles(format, isa):
    """One thread takes this weight in bands, and seven take it a tile at a time."""
    weight, values = random_weight(format, 1100, 1120)
    x, bias = torch.randn(250, 1120), torch.randn(1100)
    with threads(1):
        y = tq.linear(x, weight, bias)
    assert_near(y, x.double() @ values.T + bias, "int8")
    with threads(7):
        assert_same(tq.linear(x, weight, bias), y)


@cpu_only
@both_kinds
def test_decode_cuts_any_number_of_panels_into_streams(format, backend):
    """On one thread, the last range of rows has from 1 to 16 panels, the last of them ragged."""
    for n in [*range(1027, 1280, 16), 4200]:
        weight, values = random_weight(format, n, 64)
        x, bias = torch.randn(3, 64), torch.randn(n)
        with threads(1):
            y = tq.linear(x, weight, bias, activations="float")
            assert_near(tq.linear(x, weight, bias, activations="int8"), y, "int8")
        assert_near(y, x.double() @ values.T + bias)


@pytest.mark.parametrize(("format", "default"), [("q4_k", "int8"), ("fp6_e3m2", "float")])
def test_the_default_mode_depends_on_the_format(format, default):
    weight, _ = random_weight(format, 16, 256)
    x = torch.randn(3, 256)
    for mode in ("int8", "float"):
        same = torch.equal(tq.linear(x, weight), tq.linear(x, weight, activations=mode))
        assert same == (mode == default)
    assert_same(F.linear(x, weight), tq.linear(x, weight))


@both_kinds
def test_empty_sizes(format, backend):
    for tokens, n, k in [(0, 5, 32), (3, 0, 32), (1, 5, 0), (3, 5, 0), (9, 5, 0)]:
        weight = tq.quantize(torch.ones(n, k), format)
        bias = torch.randn(n)
        assert weight.dequantize().shape == (n, k)
        assert_same(tq.linear(torch.ones(tokens, k), weight, bias), bias.expand(tokens, n))


@swept_formats
@both_modes
def test_a_nan_or_infinity_stays_in_its_row(format, activations, backend):
    weight, _ = random_weight(format, 20, ragged_width(format, 225))
    for tokens in (3, 20):
        x = torch.randn(tokens, weight.shape[1])
        clean = tq.linear(x, weight, activations=activations)
        x[0, -1], x[2, 0] = torch.nan, torch.inf
        y = tq.linear(x, weight, activations=activations)
        assert not y[[0, 2]].isfinite().any()
        assert_same((y[1], y[3:]), (clean[1], clean[3:]))


# Faults that users have reported in other libraries.


@swept_formats
@both_modes
def test_ragged_sizes_and_short_rows(format, activations, backend):
    widths = sorted({ragged_width(format, least) for least in (32, 96, 544)})
    for k, n, tokens in backend.combinations(widths, (1, 257, 33), (17, 1, 8, 9)):
        weight = sample_weight(torch.ones(n, k), format)
        y = tq.linear(torch.ones(tokens, k), weight, activations=activations)
        if lookup(format).encoder:
            assert_near(y, torch.full((tokens, n), float(k)), "int8")
        assert_near(y, weight.dequantize().double().sum(1).expand(tokens, n), activations)


@swept_formats
@both_modes
def test_nothing_is_read_past_the_end_of_a_tensor(format, activations, backend):
    k = ragged_width(format, 125)
    data, scales = sample_canonical(before_guard_page(torch.ones(4, k)), format)
    packed = before_guard_page(ops.pack(before_guard_page(data), format, k))
    scales = before_guard_page(scales)
    assert_same(ops.unpack(packed, format, 4, k), data)
    values = reference.dequantize(data, scales, format, k)
    assert_same(ops.dequantize(packed, scales, format, 4, k, torch.float32), values)
    for tokens, dtype in [(1, torch.float32), (9, torch.float32), (9, backend.dtypes[1])]:
        x = before_guard_page(torch.ones(tokens, k, dtype=dtype))
        bias = before_guard_page(torch.zeros(4, dtype=dtype))
        y = ops.linear(x, packed, scales, bias, format, 4, k, activations)
        assert_near(y, values.double().sum(1).expand(tokens, 4), activations)


VIEWS = {
    "transposed": lambda t: t[:64, :9].T,
    "sliced": lambda t: t[1:19:2, 3:67],
    "every other column": lambda t: t[:9, ::2],
    "expanded rows": lambda t: t[:1, :64].expand(9, 64),
    "expanded columns": lambda t: t[:9, :1].expand(9, 64),
    "unaligned": lambda t: t.flatten()[1 : 1 + 9 * 64].view(9, 64),
}


@both_kinds
@pytest.mark.parametrize("view", VIEWS)
def test_strided_input_gives_the_contiguous_result(format, view, backend):
    for dtype in backend.dtypes:
        w, x = (VIEWS[view](torch.randn(64, 128).to(dtype)) for _ in range(2))
        bias = x[:, 0]
        dense = [t.clone(memory_format=torch.contiguous_format) for t in (x, w, bias)]
        expected = tq.linear(dense[0], tq.quantize(dense[1], format), dense[2])
        agree = assert_near if backend.bits_depend_on_alignment else assert_same
        agree(tq.linear(x, tq.quantize(w, format), bias), expected)


@swept_encoded_formats
@both_modes
def test_block_sums_are_not_kept_in_fp16(format, activations, backend):
    weight = tq.quantize(torch.full((4, 256), 2.0**-6), format)
    for value, tokens in [(4096.0, 1), (1e7, 1), (4096.0, 9), (1e7, 20)]:
        x = torch.full((tokens, 256), value)
        y = tq.linear(x, weight, activations=activations)
        assert_near(y, torch.full((tokens, 4), 4 * value), "int8")


@swept_encoded_formats
@both_modes
def test_tiny_rows_do_not_divide_by_zero(format, activations, backend):
    rows = torch.tensor([0, 1e-11, 1e-38, 1])[:, None].repeat(1, 256)
    bias = torch.randn(4)
    for x in (rows, rows.repeat(5, 1)):
        y = tq.linear(x, tq.quantize(rows, format), bias, activations=activations)
        assert y.isfinite().all()
        assert_same(y[:, 0], bias[0].expand(len(x)))
        assert_same(y[0], bias)


@both_modes
@pytest.mark.parametrize(("code", "value", "expected"), [(127, 127, 516128), (-128, -127, 520192)])
def test_extreme_codes_do_not_saturate(code, value, expected, activations, backend):
    one = torch.ones(1, dtype=torch.float16).view(torch.uint8)
    block = torch.cat([one, torch.full((32,), code, dtype=torch.int8).view(torch.uint8)])
    weight = tq.QuantTensor.from_ggml(block[None], "q8_0")
    for tokens in (1, 20):
        y = tq.linear(torch.full((tokens, 32), float(value)), weight, activations=activations)
        assert y.flatten().tolist() == [expected] * tokens


@cpu_only
@pytest.mark.parametrize("format", ["fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e3m3", "fp7_e4m2"])
@pytest.mark.parametrize("size", [1e-32, 1e-28, 1, 1e20])
@pytest.mark.parametrize("outlier", [1, 2**15 - 2**-9, 1e3, 1e6, 1e12])
def test_one_token_keeps_its_floats_beside_an_outlier_that_no_row_uses(
    format, size, outlier, backend
):
    weight = tq.quantize(torch.randn(70, 600).index_fill(1, torch.tensor([5, 300]), 0), format)
    x = torch.randn(1, 600).index_fill(1, torch.tensor([5, 300]), outlier) * size
    expected = x.double() @ weight.dequantize().double().T
    assert (tq.linear(x, weight) - expected).norm() < 2e-6 * expected.norm()


@cpu_only
@pytest.mark.parametrize("large", [1e3, 1e6, 1e10])
def test_one_token_keeps_a_small_minority_beside_many_unused_values(large, backend):
    weight = tq.quantize(torch.randn(70, 256).index_fill(1, torch.arange(200), 0), "fp6")
    x = torch.randn(1, 256).index_fill(1, torch.arange(200), large)
    assert_near(tq.linear(x, weight), x.double() @ weight.dequantize().double().T, "float")


@cpu_only
@every_encoded_format
def test_the_largest_codes_of_any_format_do_not_saturate(format, backend):
    weight = tq.quantize(torch.tensor([[1.0], [-1.0]]).repeat(1, 512), format)
    rising = tq.quantize(torch.ones(2, 512).index_fill(1, torch.arange(0, 512, 16), -1.01), format)
    for w in (weight, rising):
        for x in (torch.full((1, 512), -127.0), torch.full((20, 512), 127.0)):
            assert_near(tq.linear(x, w, activations="int8"), x.double() @ w.dequantize().double().T)
        for sign in (-1, 1):
            x = torch.full((1, 512), sign * (2 - 2**-23))
            expected = x.double() @ w.dequantize().double().T
            assert_near(tq.linear(x, w, activations="float"), expected, "float")


def test_weights_beyond_fp16_multiply_fp16_activations(backend):
    weight = tq.quantize(torch.full((4, 256), 1e6), "q4_k")
    x = torch.full((9, 256), 1e-4, dtype=torch.float16)
    y = tq.linear(x, weight, activations="float")
    assert_near(y, x.double() @ weight.dequantize().double().T)


def test_a_weight_too_large_for_an_fp16_scale_is_an_error():
    with pytest.raises(RuntimeError, match="too large for the FP16 scales of q4_0"):
        tq.quantize(torch.full((1, 32), 1e9), "q4_0")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda p, s, f, n, k: (p[:-1], s, f, n, k),
        lambda p, s, f, n, k: (p[..., :-1], s, f, n, k),
        lambda p, s, f, n, k: (p[:1].expand(p.shape), s, f, n, k),
        lambda p, s, f, n, k: (p.flatten(), s, f, n, k),
        lambda p, s, f, n, k: (p.float(), s, f, n, k),
        lambda p, s, f, n, k: (p, s[:-1], f, n, k),
        lambda p, s, f, n, k: (p, s.double(), f, n, k),
        lambda p, s, f, n, k: (p, s, "fp7_e3m3", n, k),
        lambda p, s, f, n, k: (p, s, "fp6", n, k),
        lambda p, s, f, n, k: (p, s, f, n + 16, k),
        lambda p, s, f, n, k: (p, s, f, n, 2 * k),
        lambda p, s, f, n, k: (p, s, f, -n, k),
        lambda p, s, f, n, k: (p, s, f, n, k + 2**32),
    ],
)
def test_a_packed_weight_that_does_not_match_is_an_error(spoil, backend):
    weight, _ = random_weight("fp6_e3m2", 40, 64)
    packed, scales, *sizes = spoil(weight._packed, weight._scales, *weight._description)
    with pytest.raises(RuntimeError, match="must"):
        ops.linear(torch.ones(3, 64), packed, scales, None, *sizes)
    with pytest.raises(RuntimeError, match="must"):
        ops.dequantize(packed, scales, *sizes, torch.float32)
