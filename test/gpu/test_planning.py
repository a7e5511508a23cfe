"""Launch planning, and the paths of GPUs other than Hopper, on emulated cards."""

from itertools import product

import pytest
import torch
from matmuls import WIDTHS, Matmul, both_halves, possible_plans
from simt.emulator import GPUS

every_card = pytest.mark.parametrize("card", GPUS)


@every_card
def test_the_choice_is_always_a_plan_that_the_card_can_run(emulator, card):
    emulator.use(card)
    sizes = [0, 1, 100, 4096, 28672, 1 << 30]
    for format, rows, columns in product(WIDTHS, sizes, sizes):
        for tokens in (1, 9, 40, 130, 2048, 1 << 30):
            chosen, possible = emulator.plans(0, format, rows, columns, tokens)
            assert chosen in possible


@every_card
def test_k_is_split_only_where_the_card_would_idle(emulator, card):
    emulator.use(card)
    narrow, _ = emulator.plans(0, "fp6_e3m2", 512, 16384, 1)
    wide, _ = emulator.plans(0, "fp6_e3m2", 28672, 8192, 2048)
    assert narrow.splits > 1
    assert wide.splits == 1
    assert wide.engine == ("wgmma" if card == "H100" else "mma")


@pytest.mark.parametrize("card", ["T4", "A100", "RTX5090"])
@both_halves
@pytest.mark.parametrize("splits", [1, 3])
def test_every_tiling_of_the_card(emulator, card, dtype, splits):
    emulator.use(card)
    for plan in possible_plans(emulator, "fp7_e3m3", splits):
        matmul = Matmul(emulator, "fp7_e3m3", plan.tokens + 1, 35, 64 * 17 + 3, dtype)
        assert matmul.is_right(matmul.run(plan)), plan


def test_bf16_on_turing_is_an_error(emulator):
    emulator.use("T4")
    matmul = Matmul(emulator, "fp6_e3m2", 1, 16, 64, torch.float16, bias=False)
    matmul.x = matmul.x.bfloat16()
    with pytest.raises(RuntimeError, match=r"x is bfloat16, which needs .* 8\.0 .* use float16"):
        matmul.run()
