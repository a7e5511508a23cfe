"""The experts on Metal. With 4 experts, up to 12 choices take matvec.metal, and more are sorted."""

import pytest
import torch
from metal_support import ON_A_MAC, ops
from support import assert_near, assert_same, canonical, every_dtype, random_weight

import torchqkern as tq
from torchqkern import reference
from torchqkern.cli._check import FFN_SLACK
from torchqkern.reference.moe import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("metal")

both_kernels = pytest.mark.parametrize("tokens", [2, 9], ids=["matvec", "matmul"])


def experts(format, rows, columns):
    return tq.quantize(torch.randn(4, rows, columns) / columns**0.5, format)


def routing(tokens):
    ids = torch.randint(-1, 4, (tokens, 2))
    ids[0] = torch.tensor([3, -1])
    return ids, torch.rand(tokens, 2).masked_fill(ids == -1, torch.nan)


@pytest.mark.parametrize(("format", "k"), [("q4_k", 256), ("fp6_e3m2", 45)])
@pytest.mark.parametrize("leading", [(1,), (3, 2), (40,), (150, 2)], ids=str)
def test_matmul(format, k, leading):
    weight, _ = random_weight(format, 4, 19, k)
    x, (ids, _) = torch.randn(*leading, k), routing(leading[0])
    ids[::2, 0] = 1  # a busy expert, with more than one tile
    expected = reference.moe_matmul(x.double(), ids, *canonical(weight))
    assert_near(tq.moe_matmul(x, weight, ids.int().T.contiguous().T), expected)


@both_kernels
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_ffn_with_biases_and_a_separate_up(activation, tokens):
    gate, up, down = experts("q8_0", 21, 32), experts("fp6", 21, 32), experts("fp6", 32, 21)
    options = {"gate_up_bias": torch.randn(42, 4).T, "down_bias": torch.randn(4, 32)}
    options |= {"alpha": 1.3, "limit": 2.5} if activation == "clamped_swiglu" else {}
    x, routed = 3 * torch.randn(tokens, 32), routing(tokens)
    y = tq.moe_ffn(x, (gate, up), down, *routed, activation=activation, **options)
    weights = map(canonical, (gate, up, down))
    expected = reference.moe_ffn(x.double(), *routed, *weights, activation=activation, **options)
    assert_near(y, expected, slack=FFN_SLACK)


@both_kernels
@every_dtype
def test_ffn_rounds_once_in_every_dtype(dtype, tokens):
    gate_up, down = experts("q4_k", 64, 256), experts("q8_0", 256, 32)
    x, (ids, router) = torch.randn(tokens, 256).to(dtype), routing(tokens)
    bias, router = torch.randn(4, 256).to(dtype), router.to(dtype)
    y = tq.moe_ffn(x, gate_up, down, ids, router, down_bias=bias)
    weights = canonical(gate_up), None, canonical(down)
    assert y.dtype == dtype
    assert_near(y, reference.moe_ffn(x.double(), ids, router, *weights, down_bias=bias))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_stays_in_its_token(activation):
    weights, routed = (experts("q8_0", 64, 32), experts("q8_0", 32, 32)), routing(9)
    x = torch.randn(9, 32)
    expected = tq.moe_ffn(x, *weights, *routed, activation=activation)
    x[0, 5] = expected[0] = torch.nan
    assert_same(tq.moe_ffn(x, *weights, *routed, activation=activation), expected)


# Faults that users have reported in other libraries: expert e is filled with e + 1, and x is 1.


def counting_experts(rows=5):
    return tq.quantize(torch.arange(1.0, 5).view(4, 1, 1).expand(4, rows, 256), "q8_0")


@pytest.mark.parametrize("tokens", [1, 9], ids=["matvec", "matmul"])
@pytest.mark.parametrize(
    ("ids", "expected"),
    [([3, 3], [1024, 1024]), ([0, -1], [256, 0]), ([1, 1, 2], [512, 512, 768])],
    ids=["idle experts", "rows left unwritten", "one expert twice"],
)
def test_routing_corners(ids, expected, tokens):
    y = tq.moe_matmul(torch.ones(tokens, 256), counting_experts(), torch.tensor([ids] * tokens))
    torch.testing.assert_close(
        y, torch.tensor(expected)[:, None].expand_as(y).float(), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_no_tokens_and_no_choices(tokens, top_k):
    gate_up, down = counting_experts(512), counting_experts(256)
    x, ids = torch.ones(tokens, 256), torch.zeros(tokens, top_k, dtype=torch.int64)
    assert tq.moe_matmul(x, down, ids).shape == (tokens, top_k, 256)
    assert_same(tq.moe_ffn(x, gate_up, down, ids, ids.float()), torch.zeros(tokens, 256))


@both_kernels
@pytest.mark.parametrize(
    ("id", "dtype"),
    [(4, torch.int32), (-2, torch.int32), (2**31 - 1, torch.int32), (2**32, torch.int64)],
)
def test_an_id_out_of_range_gives_nan_and_reads_nothing(id, dtype, tokens):
    gate_up, down = experts("q8_0", 64, 32), experts("q8_0", 32, 32)
    x, ids, router = (
        torch.ones(tokens, 32),
        torch.ones(tokens, 2, dtype=dtype),
        torch.ones(tokens, 2),
    )
    expected = tq.moe_matmul(x, down, ids), tq.moe_ffn(x, gate_up, down, ids, router)
    ids[1, 0] = id
    expected[0][1, 0] = expected[1][1] = torch.nan
    actual = tq.moe_matmul(x, down, ids), tq.moe_ffn(x, gate_up, down, ids, router)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.skipif(ON_A_MAC, reason="a GPU has no untouched pages that cost nothing")
def test_an_expert_past_32_bit_offsets():
    """Many small experts put the last one past 4 GiB, with little to emulate."""
    count, size = 2**14, 16384
    matrix = tq.quantize(torch.ones(16, size), "q8_0")._packed
    untouched = torch.UntypedStorage(count * matrix.numel())
    packed = torch.empty(0, dtype=torch.uint8).set_(untouched).view(count, *matrix.shape)
    packed[-1] = matrix
    assert packed[:-1].numel() > 2**32
    x, ids = torch.ones(1, size), torch.tensor([[count - 1]])
    y = ops.moe_matmul(x, ids, packed, torch.empty(count, 0), "q8_0", 16, size)
    torch.testing.assert_close(y, torch.full((1, 1, 16), float(size)), rtol=1e-3, atol=0)
