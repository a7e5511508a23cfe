"""The FPx quantizer, against a table search written from the definition, and against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from torchqkern._formats import FPX, lookup


def magnitudes(format):
    """The values of the codes without a sign, in order."""
    e, m = lookup(format).exponent_bits, lookup(format).mantissa_bits
    exponent, mantissa = np.divmod(np.arange(2 ** (e + m)), 2**m)
    bias = 2 ** (e - 1) - 1
    return ((exponent > 0) + mantissa / 2**m) * 2.0 ** (np.maximum(exponent, 1) - bias)


def encode(weight, format):
    """Gives the codes and the scales, having checked that the padding is zeros."""
    weight, width = torch.as_tensor(weight, dtype=torch.float32), lookup(format).block_bits
    data, scales = torch.ops.torchqkern.quantize(weight, format)
    bits = np.unpackbits(data.numpy(), axis=-1, bitorder="little")
    used = weight.shape[-1] * width
    assert 0 <= bits.shape[-1] - used < 8 and not bits[:, used:].any()
    return bits[:, :used].reshape(*weight.shape, width) @ 2 ** np.arange(width), scales.numpy()


def nearest_codes(values, format):
    levels = magnitudes(format)
    distances = np.abs(np.abs(values.astype(np.float64))[..., None] - levels)
    is_nearest = distances == distances.min(-1, keepdims=True)
    is_even = np.arange(len(levels)) % 2 == 0
    return (is_nearest * (1 + is_even)).argmax(-1) + len(levels) * np.signbit(values)


def edge_values(format):
    """One row with a scale of 1: every level and tie, and the floats on each side of the ties."""
    levels = magnitudes(format).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    row = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([row, -row])[None]


@pytest.mark.parametrize("format", FPX)
def test_rounds_to_nearest_with_ties_to_even(format):
    codes, scales = encode(edge_values(format), format)
    assert scales.tolist() == [1.0]
    np.testing.assert_array_equal(codes, nearest_codes(edge_values(format), format))


@pytest.mark.parametrize("in_features", [1, 7, 8, 255, 257, 5000])
@pytest.mark.parametrize("format", FPX)
def test_rows_have_their_own_scale(format, in_features):
    sizes = np.array([[1e-30], [0.02], [1.0], [1e30]])
    weight = (sizes * np.random.RandomState(0).standard_normal((4, in_features))).astype(np.float32)
    codes, scales = encode(weight, format)
    expected = np.abs(weight).max(-1) / np.float32(magnitudes(format)[-1])
    np.testing.assert_array_equal(scales, expected)
    np.testing.assert_array_equal(codes, nearest_codes(weight / expected[:, None], format))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("fp6_e3m2", ml_dtypes.float6_e3m2fn),
        ("fp6_e2m3", ml_dtypes.float6_e2m3fn),
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_codes_equal_ml_dtypes(format, dtype):
    random = np.random.RandomState(0).standard_t(3, (16, 999)).astype(np.float32)
    for weight in (edge_values(format), random):
        codes, scales = encode(weight, format)
        expected = (weight / scales[:, None]).astype(dtype)
        np.testing.assert_array_equal(codes, expected.view(np.uint8))


@pytest.mark.parametrize("size", [0.0, 1e-11, 1e-38, 1e-45, float(np.finfo(np.float32).max)])
@pytest.mark.parametrize("format", FPX)
def test_extreme_rows_stay_finite(format, size):
    weight = (size * np.array([[1.0, -1.0, 0.0]])).astype(np.float32)
    codes, scales = encode(weight, format)
    levels = magnitudes(format).astype(np.float32)
    values = np.concatenate([levels, -levels])[codes] * scales
    np.testing.assert_allclose(values, weight, rtol=1e-4, atol=2e-45)
