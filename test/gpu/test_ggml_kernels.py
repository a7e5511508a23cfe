"""The GGML kernels against the reference: emulated everywhere, and real where there is a GPU."""

import pytest
import torch
from matmuls import Matmul, both_halves, possible_plans, skip_if_absent
from support import GGML, assert_near, assert_same, every_dtype, every_format, random_canonical

from torchqkern import reference
from torchqkern._formats import lookup
from torchqkern._ops.layout import packed_shape

every_ggml = pytest.mark.parametrize("format", GGML)


def ragged_width(format, tiles):
    """About so many tiles; where the format allows, the last is half empty."""
    return 64 * tiles + 32 if lookup(format).block == 32 else -(-tiles // 4) * 256


@every_ggml
def test_pack_keeps_every_bit_and_dequantizes_as_the_reference(gpu, format):
    whole, scales = random_canonical(format, 2, 19, width := ragged_width(format, 5))
    for rows, columns in [(19, width), (0, width), (3, 0)]:
        data = whole[:, :rows, : lookup(format).row_bytes(columns)]
        packed = gpu.pack(data, format, columns)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            expected = reference.dequantize(data, scales, format, columns, dtype)
            assert_same(gpu.dequantize(packed, scales, format, rows, columns, dtype), expected)
        assert_same(
            gpu.unpack(gpu.pack(data.random_(), format, columns), format, rows, columns), data
        )


def test_every_exponent_of_mxfp4(gpu):
    data, scales = random_canonical("mxfp4", 256, 32)
    data[:, 0] = torch.arange(256)
    values = gpu.dequantize(gpu.pack(data, "mxfp4", 32), scales, "mxfp4", 256, 32, torch.float32)
    assert_same(values, reference.dequantize(data, scales, "mxfp4", 32))


@every_format
def test_embedding_and_the_shape_that_fake_kernels_give(gpu, format):
    data, scales = random_canonical(format, 33, 256)
    packed, ids = gpu.pack(data, format, 256), torch.tensor([[32, 0, 2], [17, 17, 16]]).T
    assert packed.shape == packed_shape(lookup(format), 33, 256, torch.device("cuda"))
    for kind, dtype in [(torch.int32, torch.float32), (torch.int64, torch.bfloat16)]:
        rows = gpu.embedding(ids.to(kind), packed, scales, format, 33, 256, dtype)
        assert_same(rows, reference.embedding(ids, data, scales, format, 256, dtype))


@pytest.mark.parametrize("id", [33, -1, 2**32])
def test_an_id_outside_the_weight_is_an_assertion(emulator, id):
    emulator.use("H100")
    data, scales = random_canonical("q4_0", 33, 32)
    weight = emulator.pack(data, "q4_0", 32), scales, "q4_0", 33, 32
    with pytest.raises(RuntimeError, match="assertion: ids must name rows"):
        emulator.embedding(torch.tensor([0, id]), *weight, torch.float32)


@every_ggml
@both_halves
def test_every_tiling_on_a_ragged_shape(gpu, format, dtype):
    for plan in possible_plans(gpu, format, splits=1 if dtype == torch.float16 else 3):
        matmul = Matmul(
            gpu, format, plan.tokens + 3, min(plan.rows, 64) + 17, ragged_width(format, 3), dtype
        )
        assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q8_0"])
@pytest.mark.parametrize("splits", [1, 7])
def test_every_tiling_goes_round_its_ring(gpu, format, splits):
    for plan in possible_plans(gpu, format, splits):
        columns = ragged_width(format, 43 if plan.tokens <= 16 else 11)
        matmul = Matmul(gpu, format, plan.tokens - 1, 20, columns, torch.float16)
        assert matmul.is_right(matmul.run(plan)), plan


@every_ggml
def test_fp32_activations_keep_their_accuracy_at_any_size(gpu, format):
    matmul = Matmul(gpu, format, 7, 20, 512, torch.float32, bias=False)
    matmul.x *= torch.tensor([1, 1e-30, 1e-7, 0, 1e5, 1e30, 3])[:, None]
    assert matmul.is_right(matmul.run())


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
    skip_if_absent(gpu, dtype)
    for weight, x in [(6e4 if format == "q4_1" else 1e6, 2.0**-14), (2.0**-6, 4096)]:
        matmul = Matmul(gpu, format, 2, 4, 256, dtype, bias=False)
        matmul.data, _ = torch.ops.torchqkern.quantize(torch.full((4, 256), weight), format)
        matmul.packed = gpu.pack(matmul.data, format, 256)
        matmul.x.fill_(x)
        assert matmul.is_right(matmul.run())


def test_fp32_rows_are_taken_a_window_at_a_time(emulator):
    emulator.use("H100", scratch_budget=5000)
    matmul = Matmul(emulator, "q4_0", 23, 21, 96, torch.float32)
    assert matmul.is_right(matmul.run())
