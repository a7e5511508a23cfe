"""causal_conv and gated_delta: the CPU and CUDA kernels, and the composite forms on Metal."""

import math

import pytest
import torch
from backends import cpu_only, only
from support import assert_near, assert_same, error_of, every_dtype
from test_layer_ops import misaligned, randn, strided
from torch.utils._pytree import tree_map_only

from torchqkern import reference
from torchqkern._ops.layer import MAX_STATE_SIDE, MAX_TAPS

ops = torch.ops.torchqkern
each_form = only(lambda backend: backend.name[:4] != "qemu" and backend.name != "metal_emulated")


def conv_arguments(dtype, length, channels=37, taps=4, silu=True, gated=False, batch=2):
    x, bias = randn(dtype, batch, length, channels * (3 if gated else 1)), randn(dtype, channels)
    state, weight = randn(dtype, batch, channels, taps), randn(dtype, channels, 1, taps)
    return [x, state, weight, bias if gated else None, silu, gated]


def delta_arguments(dtype, length, key_dim=8, value_dim=12, heads=2, key_heads=1, batch=2):
    widths = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim, heads, heads
    rows, state = [randn(dtype, batch, length, n) for n in widths], (heads, key_dim, value_dim)
    weights = torch.randn(heads) - 2, randn(dtype, heads), randn(torch.float16, value_dim)
    return [*rows, torch.randn(batch, *state), *weights, 0.01]


SOUND = {"causal_conv": conv_arguments, "gated_delta": delta_arguments}
STATE = {"causal_conv": 1, "gated_delta": 4}  # its place; the tensors before it have the tokens
every_op = pytest.mark.parametrize("name", SOUND)


def outcome(function, name, arguments):
    """The result and the new state. The given state stays as it is."""
    arguments, at = list(arguments), STATE[name]
    arguments[at] = arguments[at].clone()
    return getattr(function, name)(*arguments), arguments[at]


def assert_right(name, arguments):
    for got, expected in zip(*(outcome(f, name, arguments) for f in (ops, reference)), strict=True):
        assert got.dtype == expected.dtype and got.is_contiguous()
        assert_near(got, expected)


@each_form
@every_dtype
def test_causal_conv(dtype, backend):
    for length, channels, taps in [(1, 300, 4), (2, 128, 3), (19, 37, MAX_TAPS), (9, 1, 1)]:
        for silu, gated in [(True, False), (False, True), (True, True)]:
            assert_right("causal_conv", conv_arguments(dtype, length, channels, taps, silu, gated))


@each_form
@every_dtype
def test_gated_delta(dtype, backend):
    for sizes in [(1, MAX_STATE_SIDE, MAX_STATE_SIDE, 1), (33, 20, 43, 2), (2, 1, 3, 4, 2)]:
        assert_right("gated_delta", delta_arguments(dtype, *sizes))


@each_form
def test_a_state_may_be_kept_whole_or_forgotten(backend):
    arguments = delta_arguments(torch.float32, 3)
    arguments[3][:, 0], arguments[3][:, 1], arguments[3][:, 2] = 1e4, -1e4, 30
    arguments[0][0, 1] = 0  # as padding is
    assert_right("gated_delta", arguments)


@only(lambda backend: backend.name[:4] != "qemu" and backend.kind != "mps")
@every_op
def test_no_bit_depends_on_where_a_call_ends(name, backend):
    gated = {"gated": True} if name == "causal_conv" else {}
    arguments, at = SOUND[name](torch.bfloat16, 35, batch=1, **gated), STATE[name]
    expected = outcome(ops, name, arguments)
    parts = zip(*(rows.split([1, 0, 2, 32], 1) for rows in arguments[:at]), strict=True)
    y = torch.cat([getattr(ops, name)(*part, *arguments[at:]) for part in parts], 1)
    assert_same((y, arguments[at]), expected)


@each_form
@every_op
def test_any_strides_and_alignment_give_the_same(name, backend):
    arguments, at = SOUND[name](torch.float16, 2, batch=2), STATE[name]
    for arrange in (misaligned, strided, lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1]):
        changed = tree_map_only(torch.Tensor, arrange, arguments)
        changed[at] = misaligned(arguments[at])
        y, state = outcome(reference, name, arguments)
        assert_near(getattr(ops, name)(*changed), y)
        assert_near(changed[at], state)


@each_form
def test_a_nan_leaves_the_convolution_with_its_token(backend):
    arguments = conv_arguments(torch.float32, 12, taps=3)
    arguments[0][0, 2, 5] = math.nan
    assert ops.causal_conv(*arguments).isnan().nonzero().tolist() == [[0, t, 5] for t in (2, 3, 4)]


@cpu_only
@each_form
def test_threads_change_no_bit(backend):
    cases = {
        "causal_conv": conv_arguments(torch.float32, 9, 1000),
        "gated_delta": delta_arguments(torch.float32, 3, 64, 64, 6, 2),
    }
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append([t for name in cases for t in outcome(ops, name, cases[name])])
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


def test_the_limits_are_those_that_the_decoder_knows():
    error = error_of(ops.causal_conv, *conv_arguments(torch.float32, 1, taps=MAX_TAPS + 1))
    assert f"from 1 to {MAX_TAPS} taps, got 9" in error
    error = error_of(ops.gated_delta, *delta_arguments(torch.float32, 1, MAX_STATE_SIDE + 1))
    assert f"sizes from 1 to {MAX_STATE_SIDE}; got shape (2, 2, 129, 12)" in error


@every_op
def test_opcheck(name, device):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), SOUND[name](torch.float32, 3))
    torch.library.opcheck(getattr(ops, name).default, tuple(arguments))


@every_op
def test_gradients_are_the_references_and_pass_the_state_by(name, device):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), SOUND[name](torch.float32, 3))
    leaves = [t.requires_grad_() for t in arguments[: STATE[name]]]
    (y, state), (expected, _) = (outcome(f, name, arguments) for f in (ops, reference))
    gradients = (torch.autograd.grad(each.sin().sum(), leaves) for each in (y, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert not state.requires_grad
