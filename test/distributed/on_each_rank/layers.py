"""The parallel layers, against the layers that they were cut from."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import RANK, from_each_rank
from support import (
    assert_near,
    assert_same,
    both_kinds,
    every_dtype,
    every_format,
    quant_linear,
    random_weight,
    reloaded,
    sample_weight,
)

import torchqkern as tq
from torchqkern.distributed import ColumnParallelLinear, ParallelExperts, RowParallelLinear

KINDS = {"column": ColumnParallelLinear, "row": RowParallelLinear, "experts": ParallelExperts}
every_kind = pytest.mark.parametrize("kind", KINDS)


def case(kind, format="q4_0", dtype=torch.float32, tokens=7):
    """A whole layer with biases, whose outputs and experts do not split evenly, and its inputs."""
    x = torch.randn(tokens, 512, dtype=dtype)
    if kind != "experts":
        return quant_linear(format, in_features=512, out_features=37, dtype=dtype), [x]
    gate_up, down = (sample_weight(torch.randn(5, 512, k) / 16, format) for k in (512, 256))
    biases = {
        name: torch.randn(5, 512, dtype=dtype, requires_grad=True)
        for name in ("gate_up_bias", "down_bias")
    }
    layer = tq.nn.QuantExperts(gate_up, down, activation="clamped_swiglu", limit=2.0, **biases)
    return layer, [x, torch.randint(-1, 5, (tokens, 3)), torch.rand(tokens, 3)]


def assert_rounded_once(actual, expected):
    """A second rounding in 16 bits would change a third of the values."""
    assert actual.dtype == expected.dtype
    assert_near(actual, expected)
    if actual.dtype != torch.float32:
        assert (actual != expected).float().mean() < 0.02


@every_kind
@every_format
def test_every_format_gives_the_whole_output_on_both_ranks(kind, format):
    whole, inputs = case(kind, format)
    with torch.no_grad():
        y = KINDS[kind](whole)(*inputs)
        assert_near(y, whole(*inputs))
    assert_same(*from_each_rank(y))


@every_kind
@both_kinds
@every_dtype
def test_outputs_and_gradients_are_rounded_once(kind, format, dtype):
    whole, inputs = case(kind, format, dtype)
    part, floats = KINDS[kind](whole), [x.requires_grad_() for x in inputs if x.is_floating_point()]
    y, expected = part(*inputs), whole(*inputs)
    assert_rounded_once(y, expected)
    grad = torch.randn_like(y)
    y.backward(grad)
    ours = [x.grad.clone() for x in floats]
    for x in floats:
        x.grad = None
    expected.backward(grad)
    for actual, x in zip(ours, floats, strict=True):
        assert_rounded_once(actual, x.grad)
    for name, bias in part.named_parameters():
        if "bias" in name:
            whole_grad = whole.get_parameter(name).grad
            assert_near(
                bias.grad, whole_grad if kind == "row" else whole_grad.tensor_split(2)[RANK]
            )


@every_kind
def test_second_derivatives(kind):
    whole, (x, *rest) = case(kind, "fp6")
    x.requires_grad_()
    results = []
    for layer in (KINDS[kind](whole), whole):
        (first,) = torch.autograd.grad(layer(x, *rest).square().sum(), x, create_graph=True)
        results += torch.autograd.grad(first.square().sum(), x)
    assert_near(*results)


@every_kind
@pytest.mark.parametrize("wants_gradient", [False, True])
def test_autocast(kind, wants_gradient):
    whole, inputs = case(kind)
    inputs[0].requires_grad_(wants_gradient)
    with torch.autocast("cpu"):
        assert_rounded_once(KINDS[kind](whole)(*inputs), whole(*inputs))


@every_kind
def test_no_tokens(kind):
    whole, inputs = case(kind, tokens=0)
    assert KINDS[kind](whole)(*inputs).shape == whole(*inputs).shape


def test_a_pair_with_uneven_sizes_keeps_its_features_apart():
    up, down = quant_linear("q4_0", out_features=96), quant_linear("q4_0", in_features=96)
    first = ColumnParallelLinear(up, sizes=[32, 64], gather_output=False)
    second = RowParallelLinear(down, sizes=[32, 64], input_is_parallel=True)
    assert list(second.state_dict()) == ["bias", ["weight@0:32/96", "weight@32:96/96"][RANK]]
    x = torch.randn(2, 3, 64)
    assert_same(first(x), up(x).split([32, 64], -1)[RANK])
    assert_near(second(F.relu(first(x))), down(F.relu(up(x))))


def test_a_rank_whose_experts_are_idle():
    whole, (x, ids, weights) = case("experts")
    x.requires_grad_()
    ys = [m(x, ids.clamp(0, 0), weights) for m in (ParallelExperts(whole, sizes=[1, 4]), whole)]
    assert_near(*ys)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))


@pytest.mark.parametrize("bad", [5, -2, 2**32])
def test_an_id_that_is_no_expert_is_an_error_on_both_ranks(bad):
    whole, (x, ids, weights) = case("experts")
    with pytest.raises(RuntimeError, match=f"expert_ids.*{bad}"):
        ParallelExperts(whole)(x, ids.fill_(bad), weights)


def test_a_group_of_ones_own():
    groups = [dist.new_group([rank]) for rank in range(2)]
    torch.manual_seed(RANK)
    whole, inputs = case("row")
    assert_near(RowParallelLinear(whole, groups[RANK])(*inputs), whole(*inputs))
    with pytest.raises(TypeError, match="a ProcessGroup that this process is in"):
        RowParallelLinear(whole, groups[1 - RANK])


def test_compile_gives_one_graph_with_gradients():
    layers = {kind: case(kind, "fp6")[0] for kind in KINDS}
    x, *routing = case("experts")[1]
    x.requires_grad_()

    def forward(column, row, experts):
        return column(x) * row(experts(x, *routing))

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    ys = compiled(**{kind: KINDS[kind](layer) for kind, layer in layers.items()}), forward(**layers)
    assert_near(*ys)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))


@every_kind
@both_kinds
def test_a_state_dict_loads_on_its_own_rank_alone(kind, format):
    (whole, inputs), other = case(kind, format), case(kind, format)[0]
    part, fresh = KINDS[kind](whole), KINDS[kind](other)
    saved = from_each_rank(reloaded(part.state_dict()))
    fresh.load_state_dict(tq.from_plain(tq.to_plain(saved[RANK])))
    assert_same(fresh(*inputs), part(*inputs))
    for layer, state_dict in [(fresh, saved[1 - RANK]), (other, saved[RANK])]:
        with pytest.raises(RuntimeError, match="Missing key"):
            layer.load_state_dict(state_dict)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="one rank's part"):
            duplicate(part)


@every_kind
@both_kinds
def test_a_whole_state_dict_is_cut_as_it_loads(kind, format):
    (whole, inputs), other = case(kind, format), case(kind, format)[0]
    part = KINDS[kind](other.to("meta"))
    part.load_state_dict(whole.state_dict(), assign=True)
    assert_near(part(*inputs), whole(*inputs))
    floats = {name: torch.randn(p.shape) for name, p in whole.named_parameters()}
    for layer in (part, whole):
        layer.load_state_dict(floats)
    assert_near(part(*inputs), whole(*inputs))
    with pytest.raises(ValueError, match="must have shape"):
        part.load_state_dict(dict(part.named_parameters()))


def test_errors():
    layer = quant_linear("q4_k", in_features=768)
    with pytest.raises(ValueError, match=r"would cut a block.*sizes=\[512, 256\] fits"):
        RowParallelLinear(layer)
    with pytest.raises(ValueError, match="a size for each of 2 ranks"):
        RowParallelLinear(layer, sizes=[256] * 3)
    with pytest.raises(ValueError, match=r"\(\.\.\., 768\) with input_is_parallel=False"):
        RowParallelLinear(layer, sizes=[512, 256])(torch.randn(1024))
    with pytest.raises(TypeError, match="layer must be a QuantLinear, got Linear"):
        ColumnParallelLinear(torch.nn.Linear(4, 4))
    one = random_weight("q4_0", 1, 64, 32)[0], random_weight("q4_0", 1, 32, 32)[0]
    with pytest.raises(ValueError, match="a dimension of 1"):
        ParallelExperts(tq.nn.QuantExperts(*one))
