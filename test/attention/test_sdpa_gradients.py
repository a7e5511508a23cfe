"""The backward pass of attention."""

import math

import pytest
import torch
from support import assert_near, assert_same, band, dense_attention, every_dtype, stored
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchqkern as tq
from torchqkern import reference
from torchqkern._ops import attention_backward

ops = torch.ops.torchqkern
sdpa = tq.scaled_dot_product_attention


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(y, expected, inputs, slack=1):
    grad = torch.randn_like(y)
    grads = (torch.autograd.grad(out, inputs, grad) for out in (y, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_near(ours, theirs, slack=slack)


@pytest.fixture(params=["one tile", "many tiles"])
def tiles(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr(attention_backward, "TILE_LOGITS", 1)


@every_dtype
@pytest.mark.parametrize("mask_shape", [(45,), (37, 1), (6, 37, 45), (2, 1, 37, 45)])
def test_gradients_of_all_five_inputs(mask_shape, dtype, tiles):
    shapes = (2, 6, 37, 24), (2, 2, 45, 24), (2, 2, 45, 10), mask_shape, (6,)
    *operands, sinks = inputs = leaves(*shapes, dtype=dtype)
    y = sdpa(*operands, enable_gqa=True, softcap=1.5, sinks=sinks)
    assert_same_gradients(y, dense_attention(*operands, softcap=1.5, sinks=sinks), inputs, 2)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("window", [None, 2, 20])
@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(40, 75), (75, 20), (33, 33)])
def test_gradients_under_causal_masks_and_windows(queries, keys, newest, window, tiles):
    *operands, sinks = inputs = leaves((2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), (4,))
    bias = (causal_lower_right if newest else causal_upper_left)(queries, keys)
    y = sdpa(*operands, bias, enable_gqa=True, window=window, sinks=sinks)
    expected = dense_attention(*operands, band(queries, keys, window, newest), sinks=sinks)
    assert_same_gradients(y, expected, inputs)


def test_logsumexp_has_a_gradient(tiles):
    *operands, mask, sinks = inputs = leaves(*[(2, 2, 20, 8)] * 3, (20, 20), (2,))
    args = *operands, "f32", "f32", mask, sinks, 0.4, 2.0, "upper_left", 7
    ours, theirs = (
        y.sum(-1) * lse for y, lse in (ops.attention(*args), reference.attention(*args))
    )
    assert_same_gradients(ours, theirs, inputs)


def test_gradients_pass_through_quantized_and_rotated_keys():
    query, value = leaves((1, 4, 3, 64), (1, 2, 9, 64))
    key = stored(torch.randn(1, 2, 9, 64), "q4_1")
    y = sdpa(query, key, value, enable_gqa=True)
    assert_same_gradients(y, dense_attention(query, key, value), [query, value])

    (query,) = leaves((1, 4, 3, 80))
    cache = tq.KVCache(1, 2, 80, "q5_0", "iq4_nl", rotate=True)
    cache.append(torch.randn(1, 2, 9, 80), torch.randn(1, 2, 9, 80))
    expected = dense_attention(query, cache.keys, cache.values, band(3, 9))
    assert_same_gradients(cache.attend(query), expected, [query])


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_hidden_keys_and_empty_rows_get_no_gradient(softcap):
    query, key, value = inputs = leaves((1, 1, 3, 8), (1, 1, 4, 8), (1, 1, 4, 8))
    visible = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 1]]).bool()
    spoiled = (x + torch.tensor([0, 0, math.nan, 0])[:, None] for x in (key, value))
    y = sdpa(query, *spoiled, visible, softcap=softcap)
    assert_same_gradients(y, dense_attention(*inputs, visible, softcap=softcap), inputs)


def test_a_row_masked_by_the_minimum_shares_its_gradient_evenly():
    query, key, value = leaves((1, 1, 1, 8), (1, 1, 4, 8), (1, 1, 4, 8))
    sdpa(query, key, value, torch.full((4,), torch.finfo().min)).sum().backward()
    assert_same(value.grad, torch.full_like(value, 0.25))


def test_second_derivatives_work_in_float64_and_are_an_error_otherwise():
    def attend(query, key, value, sinks):
        return sdpa(query, key, value, is_causal=True, softcap=2.0, sinks=sinks)

    shapes = *[(1, 2, 3, 2)] * 3, (2,)
    assert torch.autograd.gradgradcheck(attend, leaves(*shapes, dtype=torch.float64))
    inputs = leaves(*shapes)
    (grad,) = torch.autograd.grad(attend(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives only for float64"):
        grad.square().sum().backward()


def test_forward_mode_is_an_error():
    x = torch.randn(1, 1, 3, 8)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        sdpa(torch.autograd.forward_ad.make_dual(x, x), x, x)


class _LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max(self.elements, *sizes, 0)
        return result


def test_neither_pass_holds_all_the_logits():
    length, saved = 2048, []
    inputs = leaves(*[(1, 2, length, 8)] * 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = sdpa(*inputs, is_causal=True, softcap=5.0)
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in inputs)
    arguments = y, y[..., 0], *inputs, *[None] * 3, "f32", "f32", 1.0, 5.0, "upper_left", 0
    with torch.no_grad(), _LargestTensor() as largest:
        attention_backward._backward(*arguments, [True] * 3 + [False] * 3)
    assert y.numel() <= largest.elements <= attention_backward.TILE_LOGITS + length


def test_writing_rows_that_a_backward_pass_needs_is_an_error():
    (query,) = leaves((1, 1, 1, 32))
    rows = torch.randn(1, 1, 4, 32)
    cache = tq.KVCache(1, 1, 32, capacity=16)
    cache.append(rows, rows)
    y = cache.attend(query).sum()
    (before,) = torch.autograd.grad(y, query, retain_graph=True)
    cache.append(rows, rows)
    assert_same(torch.autograd.grad(y, query, retain_graph=True)[0], before)
    cache.crop(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()

    y = sdpa(query, rows, rows).sum()
    ops.kv_write(rows, rows + 1, "f32")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
