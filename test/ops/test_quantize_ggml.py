"""The GGML quantizers, with their bytes decoded by the gguf package."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchqkern._formats import ENCODED, GGML, lookup

gguf = pytest.importorskip("gguf")

WITH_AN_ENCODER = [format for format in GGML if format in ENCODED]
SAMPLES = {
    "normal": lambda: 0.02 * np.random.RandomState(0).standard_normal((64, 1024)),
    "student": lambda: 0.02 * np.random.RandomState(0).standard_t(3, (64, 1024)),
}

# The relative L2 errors of llama-quantize (llama.cpp build 9222, no imatrix) on SAMPLES.
LLAMA_QUANTIZE_ERRORS = {
    "q4_0": (0.08608, 0.12408),
    "q4_1": (0.07829, 0.10177),
    "q5_0": (0.04297, 0.06439),
    "q5_1": (0.03797, 0.04859),
    "q8_0": (0.00537, 0.00862),
    "iq4_nl": (0.07642, 0.09883),
    "mxfp4": (0.11376, 0.14357),
    "q2_k": (0.29806, 0.34876),
    "q3_k": (0.15104, 0.18537),
    "q4_k": (0.07139, 0.09039),
    "q5_k": (0.03621, 0.04661),
    "q6_k": (0.01789, 0.02595),
    "iq4_xs": (0.07700, 0.10043),
}

# docs/formats.md lists these.
MAX_WEIGHTS = {
    "q4_0": 524_032,
    "q4_1": 65_504,
    "q5_0": 1_048_064,
    "q5_1": 65_504,
    "q8_0": 8_319_008,
    "iq4_nl": 8_319_008,
    "q2_k": 982_560,
    "q3_k": 8_122_496,
    "q4_k": 4_126_752,
    "q5_k": 4_126_752,
    "q6_k": 266_208_256,
    "iq4_xs": 257_889_248,
}


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def encode(weight, format):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    return torch.ops.torchqkern.quantize(weight, format)[0].numpy()


def round_trip(weight, format):
    return gguf.dequantize(encode(weight, format), ggml_type(format)).astype(np.float64)


def error(weight, format):
    return np.linalg.norm(round_trip(weight, format) - weight) / np.linalg.norm(weight)


@cache
def normal_error(format):
    """llama-quantize's where it was recorded, and else our own."""
    if format in LLAMA_QUANTIZE_ERRORS:
        return LLAMA_QUANTIZE_ERRORS[format][0]
    return error(SAMPLES["normal"](), format)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("format", LLAMA_QUANTIZE_ERRORS)
def test_error_is_below_llama_quantizes(format, sample):
    theirs = LLAMA_QUANTIZE_ERRORS[format][list(SAMPLES).index(sample)]
    assert error(SAMPLES[sample](), format) < 0.99 * theirs


@pytest.mark.parametrize("shift", [0.0, 1.0, -1.0])
@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])
def test_error_is_no_worse_than_ggufs_on_uniform_weights(format, shift):
    weight = np.random.RandomState(1).uniform(shift - 0.5, shift + 0.5, (16, 512))
    data = gguf.quantize(weight.astype(np.float32), ggml_type(format))
    theirs = np.linalg.norm(gguf.dequantize(data, ggml_type(format)) - weight)
    assert error(weight, format) <= theirs / np.linalg.norm(weight)


@pytest.mark.parametrize("value", [1.0, -1.0, 2.0**-6, -3.0, 4096.0])
@pytest.mark.parametrize("format", WITH_AN_ENCODER)
def test_constant_weights_keep_their_value(format, value):
    np.testing.assert_allclose(round_trip(np.full((2, 256), value), format), value, rtol=1e-2)


@pytest.mark.parametrize("format", WITH_AN_ENCODER)
def test_one_weight_among_zeros_lands_in_its_place(format):
    values = round_trip(np.diag(np.resize([1.0, -1.0], 256)), format)
    np.testing.assert_allclose(values, np.diag(np.resize([1.0, -1.0], 256)), atol=0.02)


@pytest.mark.parametrize("size", [0.0, 1e-11, 1e-38, 1e-45])
@pytest.mark.parametrize("format", WITH_AN_ENCODER)
def test_vanishing_rows_stay_finite_and_small(format, size):
    weight = size * np.stack([np.ones(256), -np.ones(256), np.linspace(-1, 1, 256)])
    assert np.abs(round_trip(weight, format)).max() <= 2 * size


@pytest.mark.parametrize("format", MAX_WEIGHTS)
def test_weights_are_taken_up_to_the_limit(format):
    limit = MAX_WEIGHTS[format]
    rows = [np.ones(256), -np.ones(256), np.linspace(-1, 1, 256), np.resize([1.0, -1.0], 256)]
    for row in rows:
        assert error(limit * row[None], format) < 1.5 * normal_error(format)
    for value in (1.001 * limit, -1.001 * limit, 1e9, 3e38):
        weight = np.zeros((3, 256))
        weight[2, 7] = value
        message = rf"too large for the FP16 scales of {format}, .* {limit}: .* at index \(2, 7\)"
        with pytest.raises(RuntimeError, match=message):
            encode(weight, format)


@pytest.mark.parametrize("size", [1e-35, 1e9, 1e37])
def test_mxfp4_has_the_range_of_fp32(size):
    assert error(size * np.random.RandomState(2).standard_normal((8, 256)), "mxfp4") < 0.13


def test_mxfp4_saturates_at_the_largest_float():
    largest = float(np.finfo(np.float32).max)
    values = round_trip(np.resize([largest, -largest], (1, 32)), "mxfp4")
    np.testing.assert_array_equal(values, np.resize([6 * 2.0**125, -6 * 2.0**125], (1, 32)))


def test_q8_0_never_uses_minus_128():
    codes = encode(SAMPLES["student"](), "q8_0").reshape(-1, 34)[:, 2:].view(np.int8)
    assert codes.min() == -127


@pytest.mark.parametrize("format", WITH_AN_ENCODER)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32 - 1),
    blocks=st.integers(1, 40),
    log_scale=st.floats(-2, 3),
    mean=st.floats(-3, 3),
    density=st.floats(0.05, 1),
)
def test_error_is_bounded_on_any_mix(format, seed, blocks, log_scale, mean, density):
    random, shape = np.random.RandomState(seed), (8, blocks * lookup(format).block)
    weight = 10**log_scale * random.normal(mean, 1, shape) * (random.rand(*shape) < density)
    assert error(weight, format) < 2 * normal_error(format)
