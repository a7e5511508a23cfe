"""Routing on the device, and the matmuls on groups of slots."""

import pytest
import torch
from fused_op_support import FusedMoe
from matmuls import CUDA_GGML, WIDTHS, Experts, both_halves, possible_plans
from moe_op_support import expected_ffn, gaussian, routing
from redirect import Redirect
from support import assert_near, every_dtype

import torchqkern as tq
from torchqkern.cli._check import FFN_SLACK


@pytest.mark.parametrize("format", [*CUDA_GGML, *WIDTHS])
@every_dtype
def test_one_token_and_many(gpu, format, dtype):
    for tokens in (1, 11):
        experts = Experts(gpu, format, tokens, 3, 19, 256, dtype)
        assert experts.is_right(experts.run())


@pytest.mark.parametrize("format", ["q4_k", "fp6_e3m2"])
@pytest.mark.parametrize(("card", "splits"), [("H100", 1), ("H100", 2), ("A100", 2)])
def test_every_tiling_takes_groups(emulator, format, card, splits):
    emulator.use(card)
    for plan in possible_plans(emulator, format, splits):
        if plan.tokens <= 64:
            for tokens in (1, plan.tokens + 9):
                experts = Experts(emulator, format, tokens, 2, 35, 256)
                assert experts.is_right(experts.run(plan)), plan


@pytest.mark.parametrize("formats", ["q4_k q4_k q8_0", "fp6_e3m2 fp6_e3m2", "q4_k fp6_e3m2 q8_0"])
@both_halves
def test_every_tiling_joins_gate_and_up(gpu, formats, dtype):
    """As two weights, as the halves of one, and through memory since their formats differ."""
    case = FusedMoe(formats, 256, 160, 5, dtype, experts=2, activation="clamped_swiglu")
    for plan in possible_plans(gpu, formats.split()[0], 1 if dtype == torch.float16 else 2):
        with gpu.forcing(plan), gpu.running():
            assert_near(case.run(), case.expected(), slack=FFN_SLACK)


def test_many_tokens_are_mixed_in_chunks(emulator):
    case = FusedMoe("q8_0 q8_0", 1024, 32, 65, torch.float16)
    with emulator.running():
        assert_near(case.run(), case.expected(), slack=FFN_SLACK)


@pytest.mark.parametrize(("tokens", "count"), [(4, 70), (40, 70), (300, 3)])
@every_dtype
def test_a_row_of_x_for_each_choice(gpu, tokens, count, dtype):
    experts = Experts(gpu, "q8_0", tokens, count, 5, 32, dtype)
    assert experts.is_right(experts.run())
    experts.x = torch.randn(tokens, 2, 32).to(dtype)
    assert experts.is_right(experts.run())


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_long_prompt_is_taken_a_window_at_a_time(emulator, card):
    emulator.use(card, scratch_budget=12000)
    experts = Experts(emulator, "fp6_e3m2", 50, 3, 21, 77)
    assert experts.is_right(experts.run())
    with Redirect(emulator.op):
        weights = gaussian("q4_0", 4, 64, 32), gaussian("q5_0", 4, 32, 32)
        args = torch.randn(25, 32), *weights, *routing(25)
        assert_near(tq.moe_ffn(*args), expected_ffn(*args), slack=FFN_SLACK)


def test_a_stack_has_a_limit(emulator):
    packed = emulator.pack(torch.zeros(1, 18, dtype=torch.uint8), "q4_0", 32)
    weight = packed.repeat(8193, 1, 1, 1), torch.empty(8193, 0), "q4_0", 1, 32
    with pytest.raises(RuntimeError, match="on CUDA a stack may have up to 8192 experts, got 8193"):
        emulator.moe_matmul(torch.ones(1, 32), torch.tensor([[0]]), *weight)
