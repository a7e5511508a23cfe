"""The reference against outside oracles: the gguf package for GGML, ml_dtypes for FPx."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import FPX, GGML, assert_same, every_format, random_canonical

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import lookup
from torchqkern._formats.samples import with_usual_bytes

OCP = {
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


def bit_stream(codes, bits):
    """One canonical row, built with Python's integers."""
    number = sum(int(code) << k * bits for k, code in enumerate(codes))
    return torch.tensor([list(number.to_bytes(-(-len(codes) * bits // 8), "little"))]).byte()


def every_value(format):
    bits = lookup(format).block_bits
    return reference.dequantize(bit_stream(range(2**bits), bits), torch.ones(1), format, 2**bits)[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", GGML)
def test_any_ggml_bytes_decode_as_in_the_gguf_package(format, isa):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[format.upper()]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = torch.randint(256, (2, 203, 5 * block_bytes), dtype=torch.uint8)
    expected = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    ones = torch.ones(2, lookup(format).scale_count(203))
    assert_same(reference.dequantize(data, ones, format, 5 * block), expected)
    weight = tq.QuantTensor.from_ggml(data, format)
    assert_same(weight.dequantize(), expected)
    assert_same(weight.to_ggml(), data)


@pytest.mark.parametrize("format", [name for name in GGML if lookup(name).codebook])
def test_every_row_of_a_codebook_is_the_gguf_packages(format):
    theirs = getattr(pytest.importorskip("gguf").quants, format.upper())
    theirs.init_grid()
    _, digits = np.unique(theirs.grid, return_inverse=True)
    assert np.array_equal(lookup(format).codebook.rows, digits.reshape(theirs.grid_shape))


def test_the_usual_bytes_of_tq1_0_are_those_that_the_gguf_package_writes():
    gguf = pytest.importorskip("gguf")
    data = torch.randint(256, (1000, 54), dtype=torch.uint8)
    data[:, 52:] = torch.ones(1).half().view(torch.uint8)
    values = reference.dequantize(data, torch.empty(0), "tq1_0", 256)
    written = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.TQ1_0)
    assert_same(with_usual_bytes(data, "tq1_0"), torch.from_numpy(written))


@pytest.mark.parametrize("format", OCP)
def test_fpx_elements_are_the_ocp_ones(format):
    values = every_value(format)
    expected = np.arange(len(values), dtype=np.uint8).view(OCP[format]).astype(np.float32)
    assert_same(values, torch.from_numpy(expected))


@pytest.mark.parametrize("format", OCP)
def test_fpx_rounds_as_ml_dtypes_does(format):
    largest = float(ml_dtypes.finfo(OCP[format]).max)
    row = torch.arange(-largest, largest + 1 / 64, 1 / 64)  # holds every tie
    data, scales = reference.quantize(4 * row[None], format)
    codes = row.numpy().astype(OCP[format]).view(np.uint8)
    assert scales.tolist() == [4]
    assert_same(data, bit_stream(codes, lookup(format).block_bits))


@pytest.mark.parametrize("format", FPX)
def test_fpx_values_follow_from_the_name(format):
    e, m = int(format[5]), int(format[7])
    bias = 2 ** (e - 1) - 1
    positive, negative = every_value(format).chunk(2)
    assert positive[0] == 0 and (positive.diff() > 0).all()
    assert positive[1] == 2 ** (1 - bias - m)
    assert positive[-1] == 2 ** (2**e - 1 - bias) * (2 - 2**-m)
    assert_same(negative, -positive)


@pytest.mark.parametrize("format", FPX)
def test_fpx_keeps_its_own_values(format):
    weight = torch.stack([every_value(format) * 0.25, every_value(format) * 0])
    data, scales = reference.quantize(weight, format)
    assert scales.tolist() == [0.25, 0]
    assert_same(reference.dequantize(data, scales, format, weight.shape[1]), weight)


@every_format
def test_the_reference_runs_on_any_device(format, device):
    data, scales = random_canonical(format, 3, 256)
    expected = reference.dequantize(data, scales, format, 256)
    for other in (device, torch.device("meta")):
        values = reference.dequantize(data.to(other), scales.to(other), format, 256)
        assert (values.device, values.shape) == (other, expected.shape)
        if not values.is_meta:
            assert_same(values.cpu(), expected)
