"""The kernels of every back end against the reference."""

import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from support import (
    DTYPES,
    FORMATS,
    assert_near,
    assert_same,
    before_guard_page,
    both_kinds,
    both_modes,
    every_format,
    random_canonical,
    random_weight,
    threads,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import lookup
from torchqkern.cli._check import activation_modes

ops = torch.ops.torchqkern


def ragged_width(format):
    """Past one cache block of columns, and no multiple of more than the format's own block."""
    return {1: 1093, 32: 1120, 256: 1280}[lookup(format).block]


@every_format
def test_pack_is_lossless_and_dequantize_is_exact(format, backend):
    k = ragged_width(format)
    data, scales = random_canonical(format, 2, 21, k)
    packed = ops.pack(data.to(backend), format, k)
    assert_same(ops.unpack(packed, format, 21, k).cpu(), data)
    for dtype in DTYPES:
        values = ops.dequantize(packed, scales.to(backend), format, 21, k, dtype)
        assert_same(values.cpu(), reference.dequantize(data, scales, format, k, dtype))


@every_format
@both_modes
def test_linear_matches_the_reference(format, activations, backend):
    weight, values = random_weight(format, 211, ragged_width(format), device=backend)
    for dtype in DTYPES:
        bias = torch.randn(211).to(backend, dtype)
        for tokens in (1, 2, 3, 4, 5, 7, 16, 37) if dtype == torch.float32 else (1, 19):
            x = torch.randn(tokens, weight.shape[1]).to(backend, dtype)
            y = tq.linear(x, weight, bias, activations=activations)
            assert y.dtype == dtype
            assert_near(y, x.double() @ values.T + bias, activations)


@both_kinds
@both_modes
def test_a_long_prompt(format, activations, backend):
    weight, values = random_weight(format, 70, 4128, device=backend)
    x = torch.randn(601, 4128).to(backend)
    assert_near(tq.linear(x, weight, activations=activations), x.double() @ values.T, activations)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_shape_gives_the_exact_product(backend, data):
    """Activations are whole numbers with a 127 in each block, so int8 loses nothing either."""
    format = data.draw(st.sampled_from(FORMATS))
    block = lookup(format).block
    n, k = data.draw(st.integers(1, 70)), block * data.draw(st.integers(1, 800 // block))
    leading = data.draw(st.lists(st.integers(0, 6), max_size=3))
    activations = data.draw(st.sampled_from(activation_modes(backend)))
    torch.manual_seed(data.draw(st.integers(0, 999)))
    weight, values = random_weight(format, n, k, device=backend)
    x = torch.randint(-127, 128, (*leading, k)).to(backend, torch.float32)
    x[..., ::32] = 127
    bias = torch.randn(n).to(backend) if data.draw(st.booleans()) else None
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


@both_kinds
def test_decode_cuts_any_number_of_panels_into_streams(format, isa):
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
    for tokens, n, k in [(0, 5, 32), (3, 0, 32), (3, 5, 0)]:
        weight = tq.quantize(torch.ones(n, k, device=backend), format)
        bias = torch.randn(n, device=backend)
        assert weight.dequantize().shape == (n, k)
        assert_same(
            tq.linear(torch.ones(tokens, k).to(backend), weight, bias), bias.expand(tokens, n)
        )


@every_format
@both_modes
def test_a_nan_or_infinity_stays_in_its_row(format, activations, backend):
    weight, _ = random_weight(format, 20, 256, device=backend)
    for tokens in (3, 20):
        x = torch.randn(tokens, 256).to(backend)
        clean = tq.linear(x, weight, activations=activations)
        x[0, 255], x[2, 40] = torch.nan, torch.inf
        y = tq.linear(x, weight, activations=activations)
        assert not y[[0, 2]].isfinite().any()
        assert_same((y[1], y[3:]), (clean[1], clean[3:]))


# Faults that users have reported in other libraries.


@every_format
@both_modes
def test_ragged_sizes_and_short_rows(format, activations, backend):
    for k in (256, 768) if lookup(format).block == 256 else (32, 96, 544):
        for n in (1, 33, 257):
            weight = tq.quantize(torch.ones(n, k, device=backend), format)
            for tokens in (1, 8, 9, 17):
                y = tq.linear(torch.ones(tokens, k).to(backend), weight, activations=activations)
                assert_near(y, torch.full((tokens, n), float(k)), "int8")


@every_format
@both_modes
def test_nothing_is_read_past_the_end_of_a_tensor(format, activations, isa):
    k = {1: 125, 32: 128, 256: 256}[lookup(format).block]
    data, scales = ops.quantize(before_guard_page(torch.ones(4, k)), format)
    packed = before_guard_page(ops.pack(before_guard_page(data), format, k))
    scales = before_guard_page(scales) if scales.numel() else scales
    assert_same(ops.unpack(packed, format, 4, k), data)
    assert_near(
        ops.dequantize(packed, scales, format, 4, k, torch.float32), torch.ones(4, k), "int8"
    )
    for tokens, dtype in [(1, torch.float32), (9, torch.float32), (9, torch.bfloat16)]:
        x = before_guard_page(torch.ones(tokens, k, dtype=dtype))
        bias = before_guard_page(torch.zeros(4, dtype=dtype))
        y = ops.linear(x, packed, scales, bias, format, 4, k, activations)
        assert_near(y, torch.full((tokens, 4), float(k)), "int8")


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
    for dtype in DTYPES:
        w, x = (VIEWS[view](torch.randn(64, 128).to(backend, dtype)) for _ in range(2))
        bias = x[:, 0]
        dense = [t.clone(memory_format=torch.contiguous_format) for t in (x, w, bias)]
        expected = tq.linear(dense[0], tq.quantize(dense[1], format), dense[2])
        assert_same(tq.linear(x, tq.quantize(w, format), bias), expected)


@every_format
@both_modes
def test_block_sums_are_not_kept_in_fp16(format, activations, backend):
    weight = tq.quantize(torch.full((4, 256), 2.0**-6, device=backend), format)
    for value, tokens in [(4096.0, 1), (1e7, 1), (1e7, 20)]:
        x = torch.full((tokens, 256), value, device=backend)
        y = tq.linear(x, weight, activations=activations)
        assert_near(y, torch.full((tokens, 4), 4 * value), "int8")


@every_format
@both_modes
def test_tiny_rows_do_not_divide_by_zero(format, activations, backend):
    rows = torch.tensor([0, 1e-11, 1e-38, 1], device=backend)[:, None].repeat(1, 256)
    bias = torch.randn(4, device=backend)
    for x in (rows, rows.repeat(5, 1)):
        y = tq.linear(x, tq.quantize(rows, format), bias, activations=activations)
        assert y.isfinite().all()
        assert_same(y[:, 0], bias[0].expand(len(x)))
        assert_same(y[0], bias)


@both_modes
@pytest.mark.parametrize(("code", "value", "expected"), [(127, 127, 516128), (-128, -127, 520192)])
def test_extreme_codes_do_not_saturate(code, value, expected, activations, isa):
    one = torch.ones(1, dtype=torch.float16).view(torch.uint8)
    block = torch.cat([one, torch.full((32,), code, dtype=torch.int8).view(torch.uint8)])
    weight = tq.QuantTensor.from_ggml(block[None], "q8_0")
    for tokens in (1, 20):
        y = tq.linear(torch.full((tokens, 32), float(value)), weight, activations=activations)
        assert y.flatten().tolist() == [expected] * tokens


@every_format
def test_the_largest_codes_of_any_format_do_not_saturate(format, isa):
    weight = tq.quantize(torch.tensor([[1.0], [-1.0]]).repeat(1, 512), format)
    rising = tq.quantize(torch.ones(2, 512).index_fill(1, torch.arange(0, 512, 16), -1.01), format)
    for w in (weight, rising):
        for x in (torch.full((1, 512), -127.0), torch.full((20, 512), 127.0)):
            assert_near(tq.linear(x, w, activations="int8"), x.double() @ w.dequantize().double().T)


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
def test_a_packed_weight_that_does_not_match_is_an_error(spoil, device):
    weight, _ = random_weight("fp6_e3m2", 40, 64, device=device)
    packed, scales, *sizes = spoil(weight._packed, weight._scales, *weight._description)
    with pytest.raises(RuntimeError, match="must"):
        ops.linear(torch.ones(3, 64, device=device), packed, scales, None, *sizes)
    with pytest.raises(RuntimeError, match="must"):
        ops.dequantize(packed, scales, *sizes, torch.float32)
