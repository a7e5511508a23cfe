"""Gradients reach activations and biases, and are never silently wrong."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, assert_same, both_kinds, every_dtype, quant_linear, random_weight
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchqkern as tq
from torchqkern._ops import backward

ops = torch.ops.torchqkern

CALLS = {
    "tq.linear": tq.linear,
    "F.linear": F.linear,
    "raw op": lambda x, w, bias: ops.linear(x, w._packed, w._scales, bias, *w._description),
    "checkpointed": lambda *args: checkpoint(tq.linear, *args, use_reentrant=False),
}


@both_kinds
@every_dtype
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("leading", [(), (2, 9)], ids=["vector", "batch"])
def test_gradients_are_those_of_the_dequantized_weight(
    format, dtype, call, leading, device, monkeypatch
):
    monkeypatch.setattr(backward, "TILE_WEIGHTS", 32 * 64)
    weight, values = random_weight(format, 75, 64, device=device)
    x = torch.randn(*leading, 64).to(device, dtype).requires_grad_()
    bias = torch.randn(75).to(device, dtype).requires_grad_()
    grad = torch.randn(*leading, 75).to(device, dtype)
    CALLS[call](x, weight, bias).backward(grad)
    assert x.grad.dtype == bias.grad.dtype == dtype
    assert_near(x.grad, grad.double() @ values, slack=2)
    assert_near(bias.grad, grad.double().reshape(-1, 75).sum(0))
    assert weight.grad is None


def test_the_bias_alone_trains_and_empty_batches_do_too():
    layer = quant_linear("q4_0")
    layer(torch.randn(3, 64)).sum().backward()
    x = torch.randn(0, 64, requires_grad=True)
    layer(x).sum().backward()
    assert layer.bias.grad.tolist() == [3] * 40 and x.grad.shape == (0, 64)


def test_no_graph_is_kept_when_no_gradient_is_wanted():
    layer, x = quant_linear("q4_0"), torch.randn(3, 64)
    with torch.no_grad():
        assert layer(x).grad_fn is None
    assert layer.requires_grad_(False)(x).grad_fn is None
    assert not ops.quantize(x.requires_grad_(), "fp6_e3m2")[1].requires_grad


def test_backward_never_expands_the_whole_weight():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if result.is_floating_point():
                sizes.append(result.numel())
            return result

    weight, _ = random_weight("q4_0", 4096, 2048)
    with RecordSizes():
        backward._linear_backward(
            torch.ones(1, 4096), weight._packed, weight._scales, "q4_0", 4096, 2048, None
        )
    assert max(sizes) == weight.numel() // 4


def test_a_weight_overwritten_before_backward_is_noticed():
    layer = quant_linear("q4_0")
    y = layer(torch.randn(64, requires_grad=True))
    layer.weight.copy_(torch.ones(40, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_that_are_not_there_raise():
    weight, _ = random_weight("fp6_e3m2", 5, 64)
    x = torch.randn(64, requires_grad=True)
    scales = weight._scales.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="scales must not require a gradient"):
        ops.linear(x, weight._packed, scales, None, *weight._description)
    with pytest.raises(RuntimeError, match="scales must not require a gradient"):
        ops.dequantize(weight._packed, scales, *weight._description, torch.float32)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tq.linear(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(64)), weight)


def test_second_derivatives(device):
    weight, values = random_weight("fp6_e3m2", 5, 64, device=device)
    x = torch.randn(64, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(tq.linear(x, weight).square().sum(), x, create_graph=True)
    assert_near(torch.autograd.grad(grad.sum(), x)[0], 2 * (values.T @ values).sum(0))


def test_a_lora_adapter_trains_on_top_of_frozen_weights():
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(quant_linear("q4_0", out_features=64), quant_linear("q4_0"))
    before = model[0].weight.to_ggml()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"]))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    x, losses = torch.randn(4, 64), []
    for _ in range(30):
        losses.append(model(x).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert_same(model.base_model.model[0].base_layer.weight.to_ggml(), before)
