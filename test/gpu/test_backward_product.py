"""The kernels that multiply a gradient by a weight, and the calls that reach them."""

import pytest
import torch
from matmuls import CUDA_GGML, WIDTHS, Backward, both_halves, is_within, possible_plans
from moe_op_support import gaussian, routing
from support import assert_same, every_dtype

import torchqkern as tq
from torchqkern._formats import lookup


@pytest.mark.parametrize("format", [*CUDA_GGML, *WIDTHS])
@both_halves
def test_every_tiling_on_a_ragged_shape(gpu, format, dtype):
    columns = {1: 256 + 75, 32: 256 + 96, 64: 256 + 64, 256: 512}[lookup(format).block]
    for plan in possible_plans(gpu, format, 1 if dtype == torch.float16 else 2, "backward"):
        case = Backward(gpu, format, 5, 64 + 37, columns, dtype)
        assert case.is_right(case.run(plan)), plan


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_every_tiling_goes_round_its_ring(emulator, card):
    emulator.use(card)
    for plan in possible_plans(emulator, "q4_k", 1 + (card == "A100"), "backward"):
        case = Backward(emulator, "q4_k", plan.tokens + 1, 64 * 9 + 1, 256, torch.float16)
        assert case.is_right(case.run(plan)), plan


@pytest.mark.parametrize("format", ["q5_k", "fp6_e3m2"])
@every_dtype
def test_experts(gpu, format, dtype):
    for tokens, plan in zip((1, 9), possible_plans(gpu, format, 1, "backward") * 2, strict=False):
        case = Backward(gpu, format, tokens, 21, 256, dtype, experts=3)
        assert case.is_right(case.run(plan)), plan


def test_an_expert_that_is_not_finite_spoils_no_other(gpu):
    case = Backward(gpu, "q8_0", 6, 20, 32, torch.float16, experts=2)
    case.ids.zero_()
    for plan in possible_plans(gpu, "q8_0", 1, "backward"):
        clean = case.run(plan)
        case.packed[1] = 255
        assert_same(case.run(plan), clean)
        assert case.is_right(clean)


@pytest.mark.parametrize("format", ["q4_k", "fp6_e3m2"])
def test_rows_and_gradients_beyond_fp16(gpu, format):
    sizes = torch.tensor([2e-5, 1, 1e3, 2e5]).repeat(5)
    case = Backward(gpu, format, 3, 20, 256, torch.float32)
    weight = torch.randn(20, 256) * sizes[:, None]
    case.data, case.scales = torch.ops.torchqkern.quantize(weight, format)
    case.packed = gpu.pack(case.data, format, 256)
    case.x *= torch.tensor([1e-20, 1, 1e20])[:, None] / sizes
    assert case.is_right(case.run())


@both_halves
def test_fine_tuning_dequantizes_nothing(emulator, dtype):
    def gradient(dtype):
        torch.manual_seed(0)
        x = torch.randn(20, 32).bfloat16().to(dtype).requires_grad_()
        experts = gaussian("q4_0", 4, 64, 32), gaussian("fp6_e3m2", 4, 32, 32)
        y = tq.moe_ffn(tq.linear(x, gaussian("q8_0", 32, 32)), *experts, *routing(20))
        return torch.autograd.grad(y, x, torch.randn(20, 32).bfloat16().to(dtype))[0]

    with emulator.launches() as launches:
        rounded = gradient(dtype)
    ops = {launch.op for launch in launches}
    assert "_backward_product" in ops and "dequantize" not in ops
    with emulator.running():
        exact = gradient(torch.float32)
    assert is_within(rounded, exact, 2 * torch.finfo(dtype).eps)
