"""fused_linear and fused_moe_ffn on every back end, against the reference."""

from itertools import product

import pytest
import torch
from backends import only
from fused_op_support import FusedLinear, FusedMoe
from support import assert_near, assert_same, error_of, every_dtype

from torchqkern.cli._check import FFN_SLACK
from torchqkern.reference.moe import ACTIVATIONS

ops = torch.ops.torchqkern
QKV = "q4_k fp6_e3m2 q6_k", (35, 16, 9), 256
# Elsewhere they are the composite form, whose products have their own tests.
pytestmark = only(lambda backend: backend.kind == "cuda" or not backend.is_slow)


def check(case):
    y = case.run()
    assert y.dtype == case.x.dtype and y.is_contiguous()
    assert_near(y, case.expected(), slack=FFN_SLACK)


@every_dtype
def test_weights_side_by_side(backend, dtype):
    for tokens, (norm, residual) in product((1, 11), [(True, False), (False, True)]):
        check(FusedLinear(*QKV, tokens, dtype, norm=norm, residual=residual))


@every_dtype
def test_gate_and_up_apart_and_in_one_weight(backend, dtype):
    weights = [("q4_k q6_k", (24, 24)), ("fp6_e3m2", (64,)), ("q4_k", (42,))]
    for weight, tokens, activation in backend.combinations(weights, (3, 11), ACTIVATIONS):
        check(FusedLinear(*weight, 256, tokens, dtype, True, activation, residual=True))


@every_dtype
def test_experts(backend, dtype):
    formats = ["q4_k q6_k fp6_e3m2", "q4_k fp6_e3m2"]
    for names, tokens, activation in backend.combinations(formats, (1, 3, 19), ACTIVATIONS):
        check(FusedMoe(names, 256, 32, tokens, dtype, activation=activation))


@pytest.mark.parametrize("tokens", [1, 19])
def test_experts_with_less_around_them(backend, tokens):
    case = FusedMoe("fp6_e3m2 fp6_e3m2", 40, 16, tokens, torch.float16)
    for less in (
        {"shared_weight": None},
        {"residual": None, "residual_scale": 1.0},
        {"shared": None},
    ):
        case.epilogue |= less
        check(case)
    assert_same(case.run(), ops.moe_ffn(*case.arguments()[:-4]))


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_nothing_to_multiply(backend, tokens, rows, columns):
    sizes = (rows, 0, rows), columns, tokens
    check(FusedLinear("fp6_e3m2 " * 3, *sizes, torch.float16, norm=True, residual=True))
    check(FusedMoe("fp6_e3m2 " * 2, rows, columns, tokens, torch.float16))


def test_any_strides_and_leading_sizes(backend):
    case = FusedLinear(*QKV, 4, torch.float16, norm=True, residual=True)
    expected = case.run()
    case.x = case.x.T.contiguous().T.unflatten(0, (2, 2))
    case.norm = case.norm[0].repeat_interleave(2)[::2], *case.norm[1:]
    case.epilogue = None, case.epilogue[1].T.contiguous().T.unflatten(0, (2, 2)), 0.75
    assert_same(case.run().flatten(0, 1), expected)


def differentiable_cases():
    linear = FusedLinear("q4_0 fp6_e3m2", (8, 8), 32, 3, torch.float32, True, "silu", True)
    moe = FusedMoe("q4_0 q8_0", 32, 32, 3, torch.float32)
    moe.routing[1].nan_to_num_(0)
    yield ops.fused_linear, linear, [linear.x, linear.biases[0], linear.norm[0], linear.epilogue[1]]
    epilogue = [moe.epilogue[name] for name in ("residual", "shared", "shared_weight")]
    yield ops.fused_moe_ffn, moe, [moe.x, moe.routing[1], *moe.biases, *epilogue]


def test_gradients():
    for _, case, inputs in differentiable_cases():
        for tensor in inputs:
            tensor.requires_grad_()
        grad = torch.randn_like(y := case.run())
        expected = torch.autograd.grad(case.expected(), inputs, grad.double())
        for actual, wanted in zip(torch.autograd.grad(y, inputs, grad), expected, strict=True):
            assert_near(actual, wanted, slack=FFN_SLACK)


def test_opcheck():
    for op, case, inputs in differentiable_cases():
        inputs[0].requires_grad_()
        torch.library.opcheck(op.default, case.arguments())


def test_errors():
    def error(position, value, rows=(8, 8)):
        arguments = list(FusedLinear("q4_0 q8_0", rows, 32, 1, torch.float32).arguments())
        arguments[position] = value
        return error_of(ops.fused_linear, *arguments).removeprefix("RuntimeError: ")

    assert error(4, "q4_0").endswith("the same 1 to 3 weights, got 2, 2, 2, 1 and 2")
    assert error(4, "q4_0 q4_0").startswith("weight 1: packed must come from torchqkern.pack")
    assert error(10, "silu", rows=(8, 6)).startswith("an activation needs gate and up")
    assert error(11, torch.ones(1, 8)).startswith("residual must have shape result.shape = (1, 16)")
    assert error(12, 0.5) == "residual_scale must be 1 if residual is None, got 0.5"
