"""The MoE ops on every back end, against the reference."""

import hypothesis.strategies as st
import pytest
import torch
from backends import (
    large,
    only,
    swept_encoded_formats,
    swept_formats,
    with_bad_indices,
    with_untouched_pages,
)
from hypothesis import HealthCheck, given, settings
from moe_op_support import expected_ffn, gaussian, routing
from support import (
    assert_near,
    assert_same,
    both_kinds,
    both_modes,
    canonical,
    every_dtype,
    ragged_width,
    random_weight,
    threads,
    untouched,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._formats import ENCODED, lookup
from torchqkern.cli._check import FFN_SLACK
from torchqkern.reference.moe import ACTIVATIONS

ops = torch.ops.torchqkern


@swept_formats
@both_modes
def test_matmul_matches_the_reference(format, activations, backend):
    """Few choices are multiplied one by one, and more are sorted into tiles, of several sizes."""
    n, k = backend.pick(211, 19), ragged_width(format, backend.pick(333, 45))
    weight = gaussian(format, 4, n, k)
    values = reference.dequantize(*canonical(weight), k, torch.float64)
    shapes = [(1,), (9, 2), (3, 2), (150, 2), (40,)]
    for dtype, shape in zip(backend.dtypes * 3, shapes, strict=False):
        ids, _ = routing(shape[0])
        ids[1::2, 0] = 1  # a busy expert, with more than one tile
        x = torch.randn(*shape, k).to(dtype)
        y = tq.moe_matmul(x, weight, ids.int().T.contiguous().T, activations=activations)
        every = torch.einsum("tsk,enk->tsen", x.double().view(len(x), -1, k), values)
        chosen = ids[..., None] == torch.arange(4)
        assert y.dtype == dtype
        assert_near(y, (every * chosen[..., None]).sum(2), activations)


@swept_formats
@both_modes
def test_ffn_matches_the_reference(format, activations, backend):
    hidden, inner = (ragged_width(format, least) for least in backend.pick((150, 77), (45, 21)))
    weights = gaussian(format, 4, 2 * inner, hidden), gaussian(format, 4, hidden, inner)
    x, (ids, router) = torch.randn(70, hidden), routing(70)
    expected = expected_ffn(x, *weights, ids, router)
    # With no encoder, rows have random scales, which gives down's input outliers.
    slack = FFN_SLACK if format in ENCODED else 1.5 * FFN_SLACK
    for n in backend.pick((1, 8, 70), (1, 8)):
        y = tq.moe_ffn(x[:n], *weights, ids[:n], router[:n], activations=activations)
        assert_near(y, expected[:n], activations, slack)


@only(lambda backend: backend.kind != "cuda")  # which rounds the input of `down` too
@every_dtype
@pytest.mark.parametrize("tokens", [2, 9])
def test_ffn_rounds_once(dtype, tokens, backend):
    weights = gaussian("q4_k", 4, 64, 256), gaussian("q8_0", 4, 256, 32)
    x, (ids, router) = torch.randn(tokens, 256).to(dtype), routing(tokens)
    args, bias = (x, *weights, ids, router.to(dtype)), torch.randn(4, 256).to(dtype)
    y = tq.moe_ffn(*args, down_bias=bias, activations="float")
    assert y.dtype == dtype
    assert_near(y, expected_ffn(*args, down_bias=bias))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_with_biases_and_three_formats(activation, backend):
    inner = backend.pick(96, 32)
    gate_up = gaussian("q4_k", 4, inner, 256), gaussian("fp6", 4, inner, 256)
    down = gaussian("q5_1", 4, 256, inner)
    widest = torch.float32 if backend.kind == "mps" else torch.float64
    # (tokens, the size of x, the type of the router's weights if not x's)
    calls = [(1, 3, None), (backend.pick(30, 9), 3, torch.float32), (5, 40, widest)]
    turn = ACTIVATIONS.index(activation) % len(backend.dtypes)
    dtypes = backend.dtypes[turn:] + backend.dtypes[:turn]
    for dtype, (tokens, scale, router_dtype) in backend.combinations(dtypes, calls):
        options = {
            "activation": activation,
            "gate_up_bias": torch.randn(2 * inner, 4).to(dtype).T,
            "down_bias": torch.randn(4, 256).to(dtype),
            **({"alpha": 1.3, "limit": 2.5} if activation == "clamped_swiglu" else {}),
        }
        x, (ids, router) = (scale * torch.randn(tokens, 256)).to(dtype), routing(tokens)
        args = x, gate_up, down, ids, router.to(router_dtype or dtype)
        expected = expected_ffn(*args, **options)
        assert_near(tq.moe_ffn(*args, **options, activations="float"), expected, slack=FFN_SLACK)
        if scale == 3 and "int8" in backend.activations:
            assert_near(tq.moe_ffn(*args, **options), expected, "int8", FFN_SLACK)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_what_lies_between_the_products_may_pass_fp16(dtype, backend):
    gate_up, down = (
        gaussian("q4_k", 4, 64, 256),
        tq.quantize(torch.randn(4, 256, 32) / 2**10, "fp6"),
    )
    args = (1000 * torch.randn(3, 256)).to(dtype), gate_up, down, *routing(3)
    assert_near(tq.moe_ffn(*args, activations="float"), expected_ffn(*args), slack=FFN_SLACK)


@large
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_sizes_and_routing(backend, data):
    first, second = (data.draw(st.sampled_from(backend.formats)) for _ in range(2))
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
def test_strided_input_gives_the_contiguous_result(format, backend):
    gate_up, down = gaussian(format, 4, 64, 32), gaussian(format, 4, 32, 32)
    dense = torch.randn(9, 32), *routing(9), torch.randn(4, 64), torch.randn(4, 32)

    def run(x, ids, router, first, second):
        ffn = tq.moe_ffn(x, gate_up, down, ids, router, gate_up_bias=first, down_bias=second)
        return ffn, tq.moe_matmul(x, down, ids)

    assert_same(run(*(t.T.contiguous().T for t in dense)), run(*dense))


@both_modes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_stays_in_its_token(activation, activations, backend):
    weights = gaussian("q4_0", 4, 64, 32), gaussian("q4_0", 4, 32, 32)
    x, ids, router = torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2)
    options = {"activation": activation, "activations": activations}
    clean = tq.moe_ffn(x, *weights, ids, router, **options)
    x[0, 5] = torch.nan
    y = tq.moe_ffn(x, *weights, ids, router, **options)
    assert y[0].isnan().all()
    assert_same(y[1:], clean[1:])


def test_an_absent_expert_adds_neither_its_bias_nor_its_weight(backend):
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
def test_mismatched_tensors_passed_straight_to_the_op(position, spoil, backend):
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


@swept_encoded_formats
@pytest.mark.parametrize(
    ("choices", "expected"),
    [([3, 3], [1024, 1024]), ([0, -1], [256, 0]), ([1, 1, 2], [512, 512, 768])],
    ids=["idle experts", "rows left unwritten", "one expert twice"],
)
def test_routing_corners(format, choices, expected, backend):
    weight = counting_experts(format)
    for tokens in (1, 9):
        x, ids = torch.ones(tokens, 256), torch.tensor([choices] * tokens)
        sums = torch.tensor(expected)[:, None].expand(*ids.shape, 20).float()
        dirty = [torch.full(sums.shape, torch.nan) for _ in range(16)]
        del dirty  # the allocator hands this memory out again
        tolerance = 1e-3 if format == "q8_0" else 1e-2
        torch.testing.assert_close(tq.moe_matmul(x, weight, ids), sums, rtol=tolerance, atol=0)


@both_kinds
def test_no_tokens_and_no_choices(format, backend):
    gate_up, down = counting_experts(format, 512), counting_experts(format, 256)
    for tokens, top_k in [(0, 2), (3, 0)]:
        x, ids = torch.ones(tokens, 256), torch.zeros(tokens, top_k, dtype=torch.int64)
        assert tq.moe_matmul(x, down, ids).shape == (tokens, top_k, 256)
        assert_same(tq.moe_ffn(x, gate_up, down, ids, ids.float()), torch.zeros(tokens, 256))


@with_bad_indices
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("id", "dtype"),
    [(4, torch.int32), (-2, torch.int32), (2**31 - 1, torch.int32), (2**32, torch.int64)],
)
def test_an_id_out_of_range_reads_nothing(id, dtype, tokens, backend):
    gate_up, down = gaussian("q4_0", 4, 64, 32), gaussian("q4_0", 4, 32, 32)
    x, router = torch.ones(tokens, 32), torch.ones(tokens, 2)
    ids = torch.ones(tokens, 2, dtype=dtype)
    ids[-1, 1] = id
    with backend.refusing(f"expert_ids.*{id}", "expert_ids must name experts"):
        tq.moe_matmul(x, down, ids)
    with backend.refusing(f"expert_ids.*{id}", "expert_ids must name experts"):
        tq.moe_ffn(x, gate_up, down, ids, router)


@with_untouched_pages
def test_an_expert_past_32_bit_offsets(backend):
    """Many small experts put the last one past 4 GiB, with little to emulate."""
    count, n, k = 8192, 1024, 512
    weight, values = random_weight("q8_0", n, k)
    packed = untouched(count * weight._packed.numel()).view(count, *weight._packed.shape)
    packed[-1] = weight._packed
    assert packed[:-1].numel() > 2**32
    x, ids = torch.randn(1, k), torch.tensor([[count - 1]])
    y = ops.moe_matmul(x, ids, packed, torch.empty(count, 0), "q8_0", n, k, "float")
    assert_near(y[0], x.double() @ values.T)
