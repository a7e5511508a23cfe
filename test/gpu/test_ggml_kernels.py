"""The GGML kernels against the reference: emulated everywhere, and real where there is a GPU."""

import pytest
import torch
from matmuls import (
    CUDA_GGML,
    Matmul,
    both_halves,
    is_within,
    one_per_engine,
    possible_plans,
    use_for,
)
from support import assert_near, assert_same, every_dtype, ragged_width

from torchqkern._formats import lookup

every_ggml = pytest.mark.parametrize("format", CUDA_GGML)


def width_of_tiles(format, tiles):
    """About so many tiles; where the format allows, the last is half empty."""
    return ragged_width(format, 64 * tiles + 32 * (lookup(format).block == 32))


@every_ggml
@both_halves
def test_every_tiling_on_a_ragged_shape(gpu, format, dtype):
    for plan in possible_plans(gpu, format, splits=1 if dtype == torch.float16 else 3):
        matmul = Matmul(
            gpu, format, plan.tokens + 3, min(plan.rows, 64) + 17, width_of_tiles(format, 3), dtype
        )
        assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q8_0"])
@pytest.mark.parametrize("splits", [1, 7])
def test_every_tiling_goes_round_its_ring(gpu, format, splits):
    for plan in possible_plans(gpu, format, splits):
        columns = width_of_tiles(format, 43 if plan.tokens <= 16 else 11)
        matmul = Matmul(gpu, format, plan.tokens - 1, 20, columns, torch.float16)
        assert matmul.is_right(matmul.run(plan)), plan


@every_ggml
def test_fp32_activations_keep_their_accuracy_at_any_size(gpu, format):
    matmul = Matmul(gpu, format, 7, 20, 512, torch.float32, bias=False)
    matmul.x *= torch.tensor([1, 1e-30, 1e-7, 0, 1e5, 1e30, 3])[:, None]
    for plan in possible_plans(gpu, format, 1, "exact"):
        assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("format", ["q4_k", "fp6_e3m2"])
def test_int8_lets_fp32_activations_be_rounded(gpu, format):
    matmul = Matmul(gpu, format, 5, 20, 256, torch.float32)
    arguments = matmul.x, matmul.packed, matmul.scales, matmul.bias, format, 20, 256
    exact, rounded = (gpu.linear(*arguments, mode) for mode in ("float", "int8"))
    assert_same(matmul.run(), exact)
    assert matmul.is_right(exact) and not matmul.is_right(rounded)
    assert_near(rounded, matmul.expected(), "int8", slack=0.05)


@pytest.mark.parametrize("format", ["q4_1", "q4_k", "q8_0"])
@every_dtype
def test_weights_beyond_fp16_and_sums_beyond_it(gpu, format, dtype):
    for weight, x in [(6e4 if format == "q4_1" else 1e6, 2.0**-14), (2.0**-6, 4096)]:
        matmul = Matmul(gpu, format, 2, 4, 256, dtype, bias=False)
        matmul.data, _ = torch.ops.torchqkern.quantize(torch.full((4, 256), weight), format)
        matmul.packed = gpu.pack(matmul.data, format, 256)
        matmul.x.fill_(x)
        for plan in [None, *one_per_engine(gpu, format, use=use_for(dtype))]:
            assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q8_0", "mxfp4"])
def test_rows_of_any_size_keep_their_precision_in_fp16(gpu, format):
    """Rounded as they are, the first would be subnormal and the last infinite."""
    sizes = torch.tensor([2e-5, 1, 1e3, 2e5]).repeat(5)
    matmul = Matmul(gpu, format, 12, 20, 512, torch.float32, bias=False)
    matmul.data, _ = torch.ops.torchqkern.quantize(torch.randn(20, 512) * sizes[:, None], format)
    weight = gpu.pack(matmul.data, format, 512), matmul.scales, None, format, 20, 512
    for plan in one_per_engine(gpu, format):
        with gpu.forcing(plan):
            y = gpu.linear(matmul.x, *weight, "int8")
        assert is_within(y / sizes, matmul.expected() / sizes, 1e-3), plan


def test_fp32_rows_are_taken_a_window_at_a_time(emulator):
    emulator.use("H100", scratch_budget=5000)
    matmul = Matmul(emulator, "q4_0", 23, 21, 96, torch.float32)
    assert matmul.is_right(matmul.run())
