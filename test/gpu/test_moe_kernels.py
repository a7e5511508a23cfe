"""Routing on the device, and the matmuls on groups of slots."""

import pytest
import torch
from matmuls import Experts, both_halves, possible_plans
from simt.emulator import Redirect
from support import GGML, assert_near, every_dtype
from test_moe import expected_ffn, gaussian, routing

import torchqkern as tq
from torchqkern.cli._check import FFN_SLACK


@pytest.mark.parametrize(
    "format", [*GGML, "fp3_e1m1", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e4m2"]
)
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
    with Redirect(emulator):
        weights = gaussian("q4_0", 4, 64, 32), gaussian("q5_0", 4, 32, 32)
        args = torch.randn(25, 32), *weights, *routing(25)
        assert_near(tq.moe_ffn(*args), expected_ffn(*args), slack=FFN_SLACK)


@both_halves
def test_what_lies_between_the_products_may_pass_fp16(redirected, dtype):
    gate_up, down = gaussian("q8_0", 4, 64, 32), tq.quantize(torch.randn(4, 32, 32) / 2**10, "fp6")
    args = (1000 * torch.randn(3, 32)).to(dtype), gate_up, down, *routing(3)
    assert_near(tq.moe_ffn(*args), expected_ffn(*args), slack=FFN_SLACK)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("id", [4, -2, 2**31 - 1, 2**32])
def test_an_id_out_of_range_is_an_assertion_and_no_stray_read(emulator, tokens, id):
    emulator.use("H100")
    experts = Experts(emulator, "q4_0", tokens, 4, 16, 32)
    experts.ids[-1, -1] = id
    with pytest.raises(RuntimeError, match="assertion: expert_ids must name experts"):
        experts.run()
    with Redirect(emulator), pytest.raises(RuntimeError, match="assertion: expert_ids"):
        weights = gaussian("q4_0", 4, 64, 32), gaussian("q4_0", 4, 32, 32)
        tq.moe_ffn(experts.x, *weights, experts.ids, torch.ones(tokens, 2))


def test_an_expert_past_32_bit_offsets(emulator):
    """Only the touched pages of the 4.6 GB are ever resident, so nothing is copied."""
    emulator.use("H100")
    experts = Experts(emulator, "q8_0", 1, 1, 1024, 512)
    packed = torch.empty(8192, *experts.packed.shape[1:], dtype=torch.uint8)
    packed[-1] = experts.packed[0]
    assert packed[:-1].numel() > 2**32
    weight = packed, torch.empty(8192, 0), "q8_0", 1024, 512
    ids = torch.where(experts.ids == 0, 8191, -1)
    assert experts.is_right(emulator.run("moe_matmul", experts.x, ids, *weight))
    with pytest.raises(RuntimeError, match="on CUDA a stack may have up to 8192 experts, got 8193"):
        emulator.run("moe_matmul", experts.x, ids, packed[:1].expand(8193, -1, -1, -1), *weight[1:])
