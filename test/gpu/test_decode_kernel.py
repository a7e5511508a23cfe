"""The kernel for a few tokens, and the kernels that take its place for more."""

import pytest
import torch
from fused_op_support import FusedLinear, FusedMoe
from matmuls import CUDA_GGML, WIDTHS, Matmul, both_halves, is_rounded, is_within
from redirect import Redirect
from support import assert_near, assert_same

from torchqkern._formats import lookup
from torchqkern.cli._check import FFN_SLACK

ops = torch.ops.torchqkern
QKV = "q4_k q5_0 q6_k"


def run(gpu, case):
    with Redirect(gpu.op):
        return case.run()


def check(gpu, case):
    assert_near(run(gpu, case), case.expected(), slack=FFN_SLACK)


def launches_of(emulator, op, case):
    with Redirect(emulator.op):
        arguments = case.arguments()
    with emulator.launches() as launches:
        y = op(*arguments)
    assert_near(y, case.expected(), slack=FFN_SLACK)
    return [launch.kind for launch in launches]


@pytest.mark.parametrize("format", [*CUDA_GGML, *WIDTHS])
@both_halves
def test_every_format_on_a_ragged_shape(gpu, format, dtype):
    """Warps take two steps each, and the last step is cut short where the format allows."""
    for tokens, short in [(1, 160), (7, 32)]:
        columns = 17 * 256 - {1: short + 8, 32: short, 64: short + 32, 256: 0}[lookup(format).block]
        case = FusedLinear(format, (19,), columns, tokens, dtype, residual=True)
        assert is_rounded(run(gpu, case), case.expected())


@pytest.mark.parametrize("tokens", range(1, 9))
def test_each_count_of_tokens_is_normed(gpu, tokens):
    check(gpu, FusedLinear(QKV, (17, 3, 16), 768, tokens, torch.float16, norm=True))


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_block_takes_strips_of_several_weights(emulator, tokens):
    emulator.use("T4")
    case = FusedLinear(QKV, (16 * 43 + 5, 7, 16 * 50), 1792, tokens, torch.float16, residual=True)
    assert is_rounded(run(emulator, case), case.expected())
    for weights in [("q4_k fp6_e3m2", (16 * 50 + 3,) * 2), ("fp6_e3m2", (32 * 50,))]:
        case = FusedLinear(*weights, 768, tokens, torch.float16, activation="silu")
        assert is_rounded(run(emulator, case), case.expected())


def test_more_strips_than_one_wave_of_blocks_takes(emulator):
    emulator.use("T4")
    case = FusedLinear("q4_0", (16 * 32 * 40 + 1,), 32, 8, torch.float16, residual=True)
    assert is_rounded(run(emulator, case), case.expected())


@pytest.mark.parametrize(
    ("card", "tokens", "steps"), [("T4", 1, 131), ("RTX5090", 8, 29), ("H100", 8, 29)]
)
@pytest.mark.parametrize("norm", [False, True])
def test_an_x_too_large_for_shared_memory_is_one_launch(emulator, card, tokens, steps, norm):
    emulator.use(card)
    columns = 256 * steps - 96
    case = FusedLinear("q4_1 q8_0", (5, 5), columns, tokens, torch.float16, norm, "gelu")
    assert len(launches_of(emulator, ops.fused_linear, case)) == 1


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
@pytest.mark.parametrize("rows", [(32, 16, 8), (33, 16, 7)])
def test_many_tokens_a_window_at_a_time(emulator, card, rows):
    emulator.use(card, scratch_budget=12000)
    for dtype in emulator.dtypes():
        check(emulator, FusedLinear("q4_k fp6_e3m2 q8_0", rows, 256, 21, dtype, norm=True))
        check(emulator, FusedLinear("q8_0", rows[:1], 96, 70, dtype, residual=True))
        check(emulator, FusedMoe("q4_0 q8_0", 32, 32, 25, dtype))


def test_rows_that_are_not_whole_chunks(gpu):
    check(gpu, FusedLinear("fp6_e3m2 fp4_e2m1", (9, 9), 77, 2, torch.float16, True, "relu", True))
    check(gpu, FusedMoe("fp6_e3m2 fp4_e2m1", 40, 21, 2, torch.float16))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 4, 3), (2, 40, 2), (3, 4, 2), (8, 2, 3), (16, 9, 2)]
)
@both_halves
def test_experts_sorted_and_not(gpu, tokens, experts, top_k, dtype):
    for formats in ("q4_1 fp5_e2m2 q8_0", "fp6_e3m2 q5_0"):
        check(gpu, FusedMoe(formats, 96, 32, tokens, dtype, experts, top_k, "clamped_swiglu"))


@pytest.mark.parametrize("tokens", [1, 3])
def test_fp16_holds_only_the_final_result(gpu, tokens):
    """The gating and the experts' outputs are beyond it, and the norm's squares."""
    case = FusedMoe("q8_0 q8_0", 32, 32, tokens, torch.float16)
    case.x *= 3000
    case.routing[1].mul_(1e-5 / case.down.gain)
    check(gpu, case)
    case = FusedLinear("q8_0", (32,), 64, tokens, torch.float16, norm=True)
    case.x = case.x.sign() * 6e4
    check(gpu, case)


def test_a_token_that_is_not_finite_spoils_no_other(gpu):
    case = FusedLinear(QKV, (16, 8, 8), 256, 3, torch.float16, norm=True)
    clean = run(gpu, case)
    case.x[1, 5] = torch.inf
    y = run(gpu, case)
    assert_same(y[::2], clean[::2])
    assert y[1].isnan().all()


@pytest.mark.parametrize("tokens", [1, 2, 8])
@both_halves
def test_launches(emulator, tokens, dtype):
    for case in (
        FusedLinear(QKV, (32, 16, 16), 256, tokens, dtype, norm=True),
        FusedLinear("q4_k fp6_e3m2", (32, 32), 256, tokens, dtype, True, "silu"),
        FusedLinear("q4_k", (64,), 256, tokens, dtype, True, "gelu_tanh"),
        FusedLinear("q6_k", (32,), 256, tokens, dtype, residual=True),
    ):
        assert launches_of(emulator, ops.fused_linear, case) == ["early"]
    case = FusedMoe("q4_0 q5_0 q8_0", 32, 32, tokens, dtype)
    assert launches_of(emulator, ops.fused_moe_ffn, case) == ["early"] * (3 + (tokens > 1))


@both_halves
def test_launches_of_a_prompt(emulator, dtype):
    """FP16's experts scale what the gating gives, in a kernel more."""
    for case, count in (
        (FusedLinear("q4_k q4_k", (32, 32), 256, 20, dtype, True, "silu"), 2),
        (FusedLinear("q6_k", (32,), 256, 20, dtype, residual=True), 1),
    ):
        assert launches_of(emulator, ops.fused_linear, case) == ["early"] * count
    launches = launches_of(emulator, ops.fused_moe_ffn, FusedMoe("q4_0 q8_0", 32, 32, 20, dtype))
    assert launches == ["early"] * (5 + (dtype == torch.float16))


@pytest.mark.parametrize("tokens", [2, 20])
def test_rounded_fp32_rows_keep_their_range(gpu, tokens):
    """As a row-parallel shard calls it."""
    case = Matmul(gpu, "q4_k", tokens, 20, 512, torch.float32)
    case.x, case.bias = case.x.bfloat16().float() * 2**40, case.bias * 2**40
    y = gpu.linear(case.x, case.packed, case.scales, case.bias, "q4_k", 20, 512, "int8")
    assert is_within(y, case.expected(), 1e-5 if tokens == 2 else 1e-3)
