"""The FPx kernels against the reference: emulated everywhere, and real where there is a GPU."""

import pytest
import torch
from matmuls import WIDTHS, Matmul, both_halves, one_per_engine, possible_plans, use_for
from support import FPX, assert_same, every_dtype

from torchqkern import reference
from torchqkern._backends.cuda import probes
from torchqkern._formats import lookup

every_fpx = pytest.mark.parametrize("format", FPX)
every_width = pytest.mark.parametrize("format", WIDTHS)


def all_codes(format, rows, columns):
    """Canonical data in which each row counts up from its own index."""
    bits = lookup(format).block_bits
    codes = torch.arange(rows)[:, None] + torch.arange(columns)
    stream = (codes[..., None] >> torch.arange(bits) & 1).view(rows, -1, 8)
    return (stream << torch.arange(8)).sum(-1).to(torch.uint8)


def test_emulated_primitives_repeat_the_recording(emulator):
    emulator.use("H100")
    assert probes.digests(emulator, torch.device("cpu")) == probes.RECORDED


@every_fpx
@every_dtype
def test_every_code_decodes_exactly_in_every_column(gpu, format, dtype):
    data, scales = all_codes(format, 128, 64), torch.ones(128)
    values = reference.dequantize(data, scales, format, 64, torch.float64)
    assert len(values[:, 0].unique()) == 2 ** lookup(format).block_bits - 1  # 0 equals -0
    packed = gpu.pack(data, format, 64)
    for plan in one_per_engine(gpu, format, use=use_for(dtype)):
        with gpu.forcing(plan):
            y = gpu.linear(torch.eye(64, dtype=dtype), packed, scales, None, format, 128, 64)
        assert_same(y.double().T, values)


@every_width
@both_halves
def test_every_tiling_on_a_ragged_shape(gpu, format, dtype):
    """Each type meets a split of K at every other width."""
    is_split = (lookup(format).block_bits + (dtype == torch.float16)) % 2
    for plan in possible_plans(gpu, format, splits=3 if is_split else 1):
        matmul = Matmul(gpu, format, plan.tokens + 3, plan.rows + 17, 64 * 3 + 9, dtype)
        assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("splits", [1, 2, 8])
def test_every_tiling_goes_round_its_ring(gpu, splits):
    for plan in possible_plans(gpu, "fp6_e3m2", splits):
        columns = 64 * (45 if plan.tokens <= 32 else 19) + 8
        matmul = Matmul(gpu, "fp6_e3m2", plan.tokens - 1, 20, columns, torch.float16)
        assert matmul.is_right(matmul.run(plan)), plan


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 33, 32), (8, 257, 96), (9, 33, 544), (17, 4, 1031), (150, 40, 70), (2, 3, 0)],
    ids=str,
)
def test_planned_matmul(gpu, shape, dtype):
    for bias in (True, False):
        matmul = Matmul(gpu, "fp6_e3m2", *shape, dtype, bias)
        assert matmul.is_right(matmul.run())


@every_width
def test_fp32_activations(gpu, format):
    matmul = Matmul(gpu, format, 7, 37, 64 * 9 + 3, torch.float32, bias=False)
    matmul.x *= torch.tensor([1, 1e-30, 1e-7, 0, 1e5, 1e30, 3])[:, None]
    for plan in possible_plans(gpu, format, 1 + lookup(format).block_bits % 2, "exact"):
        assert matmul.is_right(matmul.run(plan)), plan


def test_blocks_past_the_first_band_of_tokens(gpu):
    plan = possible_plans(gpu, "fp6_e3m2", splits=2)[0]
    matmul = Matmul(gpu, "fp6_e3m2", plan.tokens * 18 + 1, plan.rows + 1, 128, torch.float16)
    assert matmul.is_right(matmul.run(plan))


@pytest.mark.parametrize("format", ["fp6_e3m2", "fp6_e1m4", "fp7_e4m2"])
@pytest.mark.parametrize("magnitude", [1e6, 1e30, 1e-30])
@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
def test_activations_far_outside_fp16(gpu, format, magnitude, dtype):
    matmul = Matmul(gpu, format, 5, 40, 256, dtype, bias=False)
    matmul.x *= magnitude
    for plan in one_per_engine(gpu, format, splits=2):
        assert matmul.is_right(matmul.run(plan)), plan


@every_dtype
@pytest.mark.parametrize("columns", [72, 67])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_stay_in_their_row(gpu, dtype, columns, bad):
    matmul = Matmul(gpu, "fp6_e3m2", 3, 20, columns, dtype)
    for plan in one_per_engine(gpu, "fp6_e3m2", use=use_for(dtype)):
        matmul.x[1, 0] = 0  # right after row 0, where its last tile would read on
        clean = matmul.run(plan)
        matmul.x[1, 0] = bad
        y = matmul.run(plan)
        assert not y[1].isfinite().any()
        assert_same(y[::2], clean[::2])
