"""Launch planning, and the paths of GPUs other than Hopper, on emulated cards."""

from itertools import cycle, product

import pytest
import torch
from attentions import Attention
from matmuls import WIDTHS, Matmul, possible_plans, use_for
from simt.emulator import GPUS

from torchqkern._backends.cuda.hooks import USES

every_card = pytest.mark.parametrize("card", GPUS)


@every_card
def test_the_choice_is_always_a_plan_that_the_card_can_run(emulator, card):
    emulator.use(card)
    sizes = [0, 1, 100, 4096, 28672, 1 << 30]
    for format, rows, columns in product([*WIDTHS, "q2_k", "q8_0"], sizes, sizes):
        for tokens, use in zip((1, 9, 40, 130, 2048, 1 << 30, 3), cycle(USES), strict=False):
            chosen, possible = emulator.plans(0, format, rows, columns, tokens, use)
            assert chosen in possible


@every_card
@pytest.mark.parametrize("format", ["fp6_e3m2", "q4_k"])
def test_k_is_split_only_where_the_card_would_idle(emulator, card, format):
    emulator.use(card)
    narrow, _ = emulator.plans(0, format, 512, 16384, 1)
    wide, _ = emulator.plans(0, format, 28672, 8192, 2048)
    assert narrow.splits > 1
    assert wide.splits == 1
    assert wide.engine == ("wgmma" if GPUS[card].level == "sm90a" else "mma")


@pytest.mark.parametrize("card", ["T4", "A100", "RTX5090"])
@pytest.mark.parametrize("splits", [1, 3])
def test_every_tiling_of_the_card(emulator, card, splits):
    emulator.use(card)
    for plan, dtype in product(possible_plans(emulator, "fp7_e3m3", splits), emulator.dtypes()[1:]):
        matmul = Matmul(emulator, "fp7_e3m3", plan.tokens + 1, 35, 64 * 17 + 3, dtype)
        assert matmul.is_right(matmul.run(plan)), plan


def test_bf16_on_turing_is_an_error(emulator):
    emulator.use("T4")
    matmul = Matmul(emulator, "fp6_e3m2", 1, 16, 64, torch.float16, bias=False)
    matmul.x = matmul.x.bfloat16()
    with pytest.raises(RuntimeError, match=r"x is bfloat16, which needs .* 8\.0 .* use float16"):
        matmul.run()


@pytest.mark.parametrize("card", ["T4", "A100", "RTX4090"])
def test_ggml_tilings_of_the_card(emulator, card):
    emulator.use(card)
    for dtype in (torch.float16, torch.float32):
        for plan in possible_plans(emulator, "q5_k", 3, use_for(dtype)):
            matmul = Matmul(emulator, "q5_k", plan.tokens // 2 + 1, 35, 1280, dtype)
            assert matmul.is_right(matmul.run(plan)), plan


@pytest.mark.parametrize("card", ["A100", "RTX4090", "H100"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("format", ["f16", "q8_0"])
def test_attention_takes_tensor_cores_and_splits_only_to_decode(emulator, card, dim, format):
    emulator.use(card)
    for queries, keys in [(1, 300), (3, 300), (40, 40)]:
        case = Attention(
            emulator, queries, keys, dim, torch.float16, (format, format), heads=(2, 1)
        )
        assert case.is_right(case.run())
        plan, _ = emulator.attention_plans()
        lacks_room = dim * (2 if format == "f16" else 1) >= {"RTX4090": 256, "A100": 512}.get(
            card, 999
        )
        engine = "decode" if queries == 1 and not lacks_room else "mma"
        is_hoppers = (card, format, queries) == ("H100", "f16", 40)
        assert (plan.engine, plan.dim) == ("wgmma" if is_hoppers else engine, dim)
        assert (plan.rows <= 16) == (plan.splits > 1) == (queries < 40)


@pytest.mark.parametrize(
    ("dtype", "dim", "engine"),
    [(torch.float16, 128, "mma"), (torch.bfloat16, 64, "fma"), (torch.float32, 576, "fma")],
)
def test_attention_on_turing(emulator, dtype, dim, engine):
    emulator.use("T4")
    case = Attention(emulator, 20, 70, dim, dtype, ("q4_0", "f16"), causal="lower_right")
    assert case.is_right(case.run())
    assert emulator.attention_plans()[0].engine == engine
