"""What the quantize op promises for every format: layouts, determinism, and errors."""

import pytest
import torch
from support import DTYPES, assert_same, threads

from torchqkern._backends import cpu
from torchqkern._formats import ENCODED, FPX, GGML, lookup

quantize = torch.ops.torchqkern.quantize

# One of each kind of task: small blocks, large blocks, and rows.
KINDS = ["q4_0", "q4_k", "fp6_e3m2"]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("format", [format for format in GGML if format in ENCODED])
def test_every_isa_gives_the_same_bytes(format, isa):
    weight = random(67, 768) ** 3 * torch.logspace(-12, 2, 67)[:, None]
    with cpu.using_cpu_isa("portable"):
        expected = quantize(weight, format)
    assert_same(quantize(weight, format), expected)


@pytest.mark.parametrize("format", KINDS)
def test_every_thread_count_gives_the_same_bytes(format):
    weight = random(101, 768)
    with threads(1):
        expected = quantize(weight, format)
    for count in (2, 7):
        with threads(count):
            assert_same(quantize(weight, format), expected)


@pytest.mark.parametrize("format", ENCODED)
def test_rows_do_not_depend_on_their_neighbours(format):
    weight = random(2, 3, 5, 768)
    data, scales = quantize(weight, format)
    last_data, last_scales = quantize(weight[1, 2, 4:], format)
    assert data.shape == (2, 3, 5, lookup(format).row_bytes(768))
    assert scales.shape == (2, 3, 5 if format in FPX else 0)
    assert_same((data[1, 2, 4:], scales[1, 2, 4:]), (last_data, last_scales))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_is_read_exactly(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight = values[values.isfinite()][:, None]  # a row's scale then shows its one value
    assert_same(quantize(weight, "fp4_e3m0"), quantize(weight.float(), "fp4_e3m0"))


VIEWS = {
    "transposed": lambda w: w.view(3, 512, 40).mT,
    "sliced": lambda w: w[1:, 3::2, 100:356],
    "stepped": lambda w: w[..., 1::2],
    "expanded rows": lambda w: w[:1, :1].expand(2, 19, 512),
    "expanded columns": lambda w: w[..., :1].expand(3, 40, 256),
    "permuted": lambda w: w.transpose(0, 1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", KINDS)
def test_views_give_the_contiguous_fp32_result(format, dtype, view):
    weight = VIEWS[view](random(3, 40, 512).to(dtype))
    plain = torch.empty(weight.shape).copy_(weight)
    assert_same(quantize(weight, format), quantize(plain, format))


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 0), (0, 4, 256), (2, 0, 256)])
@pytest.mark.parametrize("format", KINDS)
def test_empty_weights(format, shape):
    data, scales = quantize(torch.empty(shape), format)
    assert data.shape == (*shape[:-1], lookup(format).row_bytes(shape[-1]))
    assert_same(scales, torch.zeros(*shape[:-2], shape[-2] if format in FPX else 0))


@pytest.mark.parametrize("text", ["NaN", "inf", "-inf"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [*KINDS, "mxfp4"])
def test_the_first_non_finite_weight_is_named(format, dtype, text):
    weight = random(2, 40, 512).to(dtype)
    weight[0, 33, 300] = weight[0, 33, 301] = weight[1, 39, 511] = float(text)
    with pytest.raises(RuntimeError, match=rf"must be finite, got {text} at index \(0, 33, 300\)"):
        quantize(weight, format)


@pytest.mark.parametrize(
    ("weight", "format", "message"),
    [
        (torch.ones(256), "q4_0", r"weight must have shape \(\.\.\., out_features, in_features\)"),
        (torch.ones(()), "fp6_e3m2", r"weight must have shape .* got \(\)"),
        (torch.ones(2, 576), "q4_k", "q4_k needs in_features to be a multiple of 256, got 576"),
        (torch.ones(2, 32).double(), "q4_0", "weight must be float32, bfloat16 or float16"),
        (torch.ones(2, 32).int(), "q4_0", "weight must be float32, bfloat16 or float16"),
        (torch.ones(2, 32), "q9", "format must be one of q4_0, .*; got 'q9'"),
    ],
)
def test_bad_arguments(weight, format, message):
    with pytest.raises(RuntimeError, match=message):
        quantize(weight, format)
