"""The MoE kernels of every instruction set against the reference."""

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from support import (
    DTYPES,
    FORMATS,
    assert_near,
    assert_same,
    both_kinds,
    both_modes,
    canonical,
    every_dtype,
    every_format,
    threads,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import lookup
from torchqkern.cli._check import FFN_SLACK
from torchqkern.reference.moe import ACTIVATIONS

ops = torch.ops.torchqkern


def gaussian(format, *shape):
    """Experts that keep their input's scale."""
    return tq.quantize(torch.randn(shape) / shape[-1] ** 0.5, format)


def routing(tokens, experts=4, top_k=2):
    """Skewed ids with some -1, and their weights."""
    ids = (torch.rand(tokens, top_k).square() * (experts + 1)).long() - 1
    ids[:1, 0] = experts - 1
    return ids, torch.rand(tokens, top_k) + 0.1


def expected_ffn(x, gate_up, down, ids, router, **options):
    gate, up = map(canonical, gate_up) if isinstance(gate_up, tuple) else (canonical(gate_up), None)
    return reference.moe_ffn(x.double(), ids, router, gate, up, canonical(down), **options)


@every_format
@both_modes
def test_matmul_matches_the_reference(format, activations, isa):
    k = {1: 333, 32: 352, 256: 512}[lookup(format).block]
    weight = gaussian(format, 4, 211, k)
    values = reference.dequantize(*canonical(weight), k, torch.float64)
    for dtype, shape in zip(DTYPES * 2, [(1,), (9, 2), (3,), (70, 2), (40,)], strict=False):
        ids, _ = routing(shape[0])
        x = torch.randn(*shape, k).to(dtype)
        y = tq.moe_matmul(x, weight, ids.int(), activations=activations)
        every = torch.einsum("tsk,enk->tsen", x.double().view(len(x), -1, k), values)
        chosen = ids[..., None] == torch.arange(4)
        assert y.dtype == dtype
        assert_near(y, (every * chosen[..., None]).sum(2), activations)


@every_format
@both_modes
def test_ffn_matches_the_reference(format, activations, isa):
    hidden, inner = {1: (150, 77), 32: (160, 96), 256: (256, 256)}[lookup(format).block]
    weights = gaussian(format, 4, 2 * inner, hidden), gaussian(format, 4, hidden, inner)
    x, (ids, router) = torch.randn(70, hidden), routing(70)
    expected = expected_ffn(x, *weights, ids, router)
    for n in (1, 8, 70):
        y = tq.moe_ffn(x[:n], *weights, ids[:n], router[:n], activations=activations)
        assert_near(y, expected[:n], activations, FFN_SLACK)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@every_dtype
def test_activations_with_biases_and_three_formats(activation, dtype, isa):
    gate_up = gaussian("q4_k", 4, 96, 256), gaussian("fp6", 4, 96, 256)
    down = gaussian("q5_1", 4, 256, 96)
    options = {
        "activation": activation,
        "gate_up_bias": torch.randn(4, 192).to(dtype),
        "down_bias": torch.randn(4, 256).to(dtype),
        **({"alpha": 1.3, "limit": 2.5} if activation == "clamped_swiglu" else {}),
    }
    for tokens, scale, router_dtype in [
        (1, 3, dtype),
        (30, 3, torch.float32),
        (5, 40, torch.float64),
    ]:
        ids, router = routing(tokens)
        args = (
            (scale * torch.randn(tokens, 256)).to(dtype),
            gate_up,
            down,
            ids,
            router.to(router_dtype),
        )
        expected = expected_ffn(*args, **options)
        assert_near(tq.moe_ffn(*args, **options, activations="float"), expected, slack=FFN_SLACK)
        if scale == 3:
            assert_near(tq.moe_ffn(*args, **options), expected, "int8", FFN_SLACK)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_sizes_and_routing(isa, data):
    first, second = (data.draw(st.sampled_from(FORMATS)) for _ in range(2))
    hidden, inner = (
        lookup(f).block * data.draw(st.integers(1, max(1, 100 // lookup(f).block)))
        for f in (first, second)
    )
    experts, tokens, top_k = (data.draw(st.integers(1, most)) for most in (5, 40, 4))
    torch.manual_seed(data.draw(st.integers(0, 999)))
    gate_up, down = (
        gaussian(first, experts, 2 * inner, hidden),
        gaussian(second, experts, hidden, inner),
    )
    args = torch.randn(tokens, hidden), gate_up, down, *routing(tokens, experts, top_k)
    y = tq.moe_ffn(*args, activations="float")
    torch.testing.assert_close(y.double(), expected_ffn(*args), rtol=1e-4, atol=1e-4)


@both_kinds
def test_a_long_prompt_at_any_thread_count(format, isa):
    weights = gaussian(format, 4, 192, 64), gaussian(format, 4, 64, 96)
    args = torch.randn(5120, 64), *weights, *routing(5120)
    y = tq.moe_ffn(*args)
    assert_near(y, expected_ffn(*args), "int8", FFN_SLACK)
    for count in (1, 5):
        with threads(count):
            assert_same(tq.moe_ffn(*args), y)


@both_kinds
def test_a_wide_busy_expert_is_taken_in_bands(format, isa):
    weights = gaussian(format, 1, 2 * 1120, 1056), gaussian(format, 1, 1056, 1120)
    x, ids, router = torch.randn(200, 1056), torch.zeros(200, 1).long(), torch.ones(200, 1)
    with threads(1):
        y = tq.moe_ffn(x, *weights, ids, router, activations="float")
    expected = expected_ffn(x[-9:], *weights, ids[-9:], router[-9:])
    assert_near(y[-9:], expected, "float", FFN_SLACK)
    with threads(7):
        assert_same(tq.moe_ffn(x, *weights, ids, router, activations="float"), y)


@both_kinds
def test_strided_input_gives_the_contiguous_result(format):
    gate_up, down = gaussian(format, 4, 64, 32), gaussian(format, 4, 32, 32)
    dense = torch.randn(9, 32), *routing(9), torch.randn(4, 64), torch.randn(4, 32)

    def run(x, ids, router, first, second):
        ffn = tq.moe_ffn(x, gate_up, down, ids, router, gate_up_bias=first, down_bias=second)
        return ffn, tq.moe_matmul(x, down, ids)

    assert_same(run(*(t.T.contiguous().T for t in dense)), run(*dense))


@both_modes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_stays_in_its_token(activation, activations, isa):
    weights = gaussian("q4_0", 4, 64, 32), gaussian("q4_0", 4, 32, 32)
    x, ids, router = torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2)
    options = {"activation": activation, "activations": activations}
    clean = tq.moe_ffn(x, *weights, ids, router, **options)
    x[0, 5] = torch.nan
    y = tq.moe_ffn(x, *weights, ids, router, **options)
    assert y[0].isnan().all()
    assert_same(y[1:], clean[1:])


def test_an_absent_expert_adds_neither_its_bias_nor_its_weight(isa):
    weights = gaussian("q4_0", 4, 64, 32), gaussian("q4_0", 4, 32, 32)
    x, ids = torch.randn(2, 32), torch.tensor([[1, -1], [-1, -1]])
    router = torch.tensor([[0.5, torch.nan], [1, torch.inf]])
    y = tq.moe_ffn(x, *weights, ids, router, down_bias=torch.ones(4, 32))
    alone = tq.moe_ffn(x[:1], *weights, ids[:1, :1], router[:1, :1], down_bias=torch.ones(4, 32))
    assert_same(y, torch.cat([alone, torch.zeros(1, 32)]))


@pytest.mark.parametrize(
    ("position", "spoil"),
    [
        (0, lambda x: x[:, :32]),
        (1, lambda ids: ids[:1]),
        (1, lambda ids: ids.float()),
        (2, lambda router: router[:, :1]),
        (2, lambda router: router.long()),
        (3, lambda gate: gate[:3]),
        (4, lambda scales: scales[:, :-1]),
        (5, lambda format: "fp5_e2m2"),
        (6, lambda up: None),
        (7, lambda scales: None),
        (9, lambda down: down[0]),
        (12, lambda bias: bias[:3]),
        (13, lambda bias: bias.half()),
        (14, lambda size: 2 * size),
        (14, lambda size: -size),
        (15, lambda activation: "tanh"),
    ],
)
def test_mismatched_tensors_passed_straight_to_the_op(position, spoil):
    weight = gaussian("fp6", 4, 64, 64)
    parts = (weight._packed, weight._scales, weight.format)
    args = [torch.ones(3, 64), *routing(3), *parts * 3, torch.ones(4, 128), torch.ones(4, 64), 64]
    args.append("silu")
    assert ops.moe_ffn(*args).shape == (3, 64)
    args[position] = spoil(args[position])
    with pytest.raises(RuntimeError, match=r"must|needs"):
        ops.moe_ffn(*args)


# Faults that users have reported in other libraries: expert e is filled with e + 1, and x is 1.


def counting_experts(format, n=20):
    return tq.quantize(torch.arange(1.0, 5).view(4, 1, 1).expand(4, n, 256), format)


@every_format
@pytest.mark.parametrize(
    ("ids", "expected"),
    [([[3, 3]] * 5, [1024, 1024]), ([[0, -1]], [256, 0]), ([[1, 1, 2]] * 9, [512, 512, 768])],
    ids=["idle experts", "rows left unwritten", "one expert twice"],
)
def test_routing_corners(format, ids, expected, isa):
    weight, ids = counting_experts(format), torch.tensor(ids)
    x = torch.ones(len(ids), 256)
    expected = torch.tensor(expected)[:, None].expand(*ids.shape, 20).float()
    dirty = [torch.full(expected.shape, torch.nan) for _ in range(16)]
    del dirty  # the allocator hands this memory out again
    torch.testing.assert_close(tq.moe_matmul(x, weight, ids), expected, rtol=0.01, atol=0)


@both_kinds
def test_no_tokens_and_no_choices(format, isa):
    gate_up, down = counting_experts(format, 512), counting_experts(format, 256)
    for tokens, top_k in [(0, 2), (3, 0)]:
        x, ids = torch.ones(tokens, 256), torch.zeros(tokens, top_k, dtype=torch.int64)
        assert tq.moe_matmul(x, down, ids).shape == (tokens, top_k, 256)
        assert_same(tq.moe_ffn(x, gate_up, down, ids, ids.float()), torch.zeros(tokens, 256))


@pytest.mark.parametrize(
    ("id", "dtype"),
    [(4, torch.int32), (-2, torch.int32), (2**31 - 1, torch.int32), (2**32, torch.int64)],
)
def test_ids_out_of_range(id, dtype):
    gate_up, down = counting_experts("q4_0", 512), counting_experts("q4_0", 256)
    x, ids = torch.ones(2, 256), torch.tensor([[0], [id]], dtype=dtype)
    with pytest.raises(RuntimeError, match=f"expert_ids.*{id}"):
        tq.moe_matmul(x, down, ids)
    with pytest.raises(RuntimeError, match=f"expert_ids.*{id}"):
        tq.moe_ffn(x, gate_up, down, ids, torch.ones(2, 1))


def test_an_expert_past_32_bit_offsets(isa):
    size = 16384
    panel = tq.quantize(torch.ones(16, size), "q8_0")._packed
    packed = torch.empty(
        9, size // 16, panel.shape[-1], dtype=torch.uint8
    )  # untouched pages are free
    packed[8] = panel
    assert packed[:8].numel() > 2**31
    x, ids = torch.ones(1, size), torch.tensor([[8]])
    y = ops.moe_matmul(x, ids, packed, torch.empty(9, 0), "q8_0", size, size)
    assert_near(y, torch.full((1, 1, size), float(size)), "int8")
