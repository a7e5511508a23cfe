"""QuantLinear under what people do to models."""

import copy
import pickle

import pytest
import torch
from support import (
    assert_near,
    assert_same,
    both_kinds,
    every_dtype,
    needs_cuda,
    quant_linear,
    reloaded,
)
from torch import nn

import torchqkern as tq


@both_kinds
@pytest.mark.parametrize("bias", [True, False])
def test_from_linear(format, bias, device):
    linear = nn.Linear(64, 40, bias=bias, device=device).eval()
    layer = tq.nn.QuantLinear.from_linear(linear, format, activations="float")
    assert isinstance(layer, nn.Linear) and not layer.training
    assert isinstance(layer.weight, tq.QuantTensor) and isinstance(layer.weight, nn.Parameter)
    assert repr(layer) == (
        f"QuantLinear(in_features=64, out_features=40, bias={bias}, format={format}, "
        "activations=float)"
    )
    x = torch.randn(2, 3, 64, device=device)
    expected = x.double() @ tq.quantize(linear.weight, format).dequantize().double().T
    expected += linear.bias if bias else 0
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    assert_near(layer(x), expected)


@both_kinds
@pytest.mark.parametrize("assign", [False, True])
def test_a_strict_load_gives_identical_output(format, assign, device):
    source, target = quant_linear(format, device), quant_linear(format, device)
    x = torch.randn(3, 64, device=device)
    assert not torch.equal(source(x), target(x))
    target.load_state_dict(reloaded(source.state_dict(), weights_only=True), assign=assign)
    assert list(target.state_dict()) == ["weight", "bias"]
    assert_same(target(x), source(x))


@both_kinds
def test_a_float_state_dict_is_quantized_as_it_loads(format, device):
    linear, layer = nn.Linear(64, 40, device=device), quant_linear(format, device)
    layer.load_state_dict(linear.state_dict())
    x = torch.randn(3, 64, device=device)
    assert_same(layer(x), tq.nn.QuantLinear.from_linear(linear, format)(x))
    with pytest.raises(RuntimeError, match="must be a QuantTensor"):
        layer.load_state_dict(linear.state_dict(), assign=True)


def test_another_format_loads_only_by_assignment():
    source, target = quant_linear("q8_0"), quant_linear("q4_0")
    with pytest.raises(RuntimeError, match="a q4_0 weight cannot take q8_0 values"):
        target.load_state_dict(source.state_dict())
    target.load_state_dict(source.state_dict(), assign=True)
    assert target.weight.format == "q8_0"


@both_kinds
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_meta_loads_without_its_float_weights(format, assign, device):
    source, target = quant_linear(format, device), quant_linear(format, "meta")
    assert target(torch.empty(3, 64, device="meta")).shape == (3, 40)
    if not assign:
        target.to_empty(device=device)
    target.load_state_dict(source.state_dict(), assign=assign)
    x = torch.randn(3, 64, device=device)
    assert_same(target(x), source(x))
    assert source.to("meta").weight.is_meta


@both_kinds
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: reloaded(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_duplicate_is_equal_independent_and_as_tied(format, duplicate, device):
    model = nn.Sequential(*(quant_linear(format, device, 64, 64) for _ in range(2)))
    model[1].weight = model[0].weight
    x = torch.randn(3, 64, device=device)
    expected = model(x)
    twin = duplicate(model)
    model[0].weight.copy_(torch.zeros(64, 64))
    assert isinstance(twin[0].weight, nn.Parameter) and twin[0].weight is twin[1].weight
    assert_same(twin(x), expected)
    assert not torch.equal(model(x), expected)


@both_kinds
@every_dtype
def test_to_dtype_casts_the_bias_and_not_the_values(format, dtype, device):
    layer = quant_linear(format, device)
    weight, values = layer.weight, layer.weight.dequantize()
    layer.to(dtype)
    assert layer.weight is weight and weight.dtype == layer.bias.dtype == dtype
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert_same(weight.dequantize(torch.float32), values)
    assert layer(torch.ones(64, dtype=dtype, device=device)).dtype == dtype


def test_a_refused_conversion_leaves_the_layer_whole():
    layer, x = quant_linear("q4_0"), torch.randn(3, 64)
    expected = layer(x)
    with pytest.raises(TypeError, match="must be float32, bfloat16 or float16"):
        layer.double()
    assert_same(layer(x), expected)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("grad", [False, True])
def test_autocast(format, dtype, grad, device):
    layer = quant_linear(format, device)
    x = torch.randn(3, 64, device=device, requires_grad=True)
    with torch.set_grad_enabled(grad), torch.autocast(device.type, dtype):
        y = layer(x)
    assert_same(y, tq.linear(x.to(dtype), layer.weight, layer.bias.to(dtype)))
    if grad:
        y.sum().backward()
        assert x.grad.dtype == layer.bias.grad.dtype == torch.float32
        assert_near(x.grad.to(dtype), layer.weight.dequantize().sum(0).expand(3, 64), slack=2)


@both_kinds
def test_made_outside_inference_mode_and_used_inside(format, device):
    layer, other = quant_linear(format, device), quant_linear(format, device)
    x = torch.randn(3, 64, device=device)
    expected = layer(x)
    with torch.inference_mode():
        other.load_state_dict(reloaded(layer.state_dict()))
        assert_same(other(x), expected)
        assert_same(copy.deepcopy(layer).to(device)(x), expected)
        assert layer.to(torch.bfloat16)(x.bfloat16()).dtype == torch.bfloat16


@both_kinds
def test_made_inside_inference_mode_and_trained_through_outside(format, device):
    with torch.inference_mode():
        layer = quant_linear(format, device, bias=False).half().float()
    layer.load_state_dict(quant_linear(format, device, bias=False).state_dict())
    x = torch.randn(64, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert_near(x.grad, layer.weight.dequantize().double().sum(0))


@both_kinds
def test_a_write_to_the_weight_reaches_the_output(format, device):
    layer = quant_linear(format, device, bias=False)
    x = torch.randn(3, 64, device=device)
    for write in (
        lambda weight: layer.weight.copy_(weight),
        lambda weight: setattr(layer.weight, "data", weight),
        lambda weight: setattr(layer, "weight", nn.Parameter(weight, requires_grad=False)),
        lambda weight: layer.state_dict()["weight"].copy_(weight),
    ):
        other = tq.quantize(torch.randn(40, 64, device=device), format)
        write(other)
        assert_same(layer(x), tq.linear(x, other))


@needs_cuda
def test_a_module_moves_to_cuda_and_back():
    layer, x = quant_linear("fp6"), torch.randn(3, 64)
    weight, expected = layer.weight, layer(x)
    assert_near(layer.cuda()(x.cuda()), expected, slack=2)
    assert layer.weight is weight and weight.is_cuda
    assert_same(layer.to("cpu")(x), expected)


@needs_cuda
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_state_dict_crosses_devices(saved_on, loaded_on, mapped):
    source, target = quant_linear("fp6", saved_on), quant_linear("fp6", loaded_on)
    state = reloaded(source.state_dict(), map_location=loaded_on if mapped else None)
    assert state["weight"].device.type == (loaded_on if mapped else saved_on)
    target.load_state_dict(state)
    assert target.weight.device.type == loaded_on
    assert_same(target.weight.dequantize().cpu(), source.weight.dequantize().cpu())


@needs_cuda
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_cuda_graph_replays_on_new_input(tokens):
    layer = quant_linear("fp6", "cuda", 512, 96, bias=False, dtype=torch.bfloat16)
    x = torch.ones(tokens, 512, dtype=torch.bfloat16, device="cuda")
    ids = torch.tensor([0, 95], device="cuda")
    once = layer(x)
    nn.functional.embedding(ids, layer.weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, rows = layer(x), nn.functional.embedding(ids, layer.weight)
    x.fill_(2)
    ids.fill_(17)
    graph.replay()
    assert_same(y, 2 * once)
    assert_same(rows, layer.weight.dequantize()[[17, 17]])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_second_gpu_while_the_first_is_current():
    layer, x = quant_linear("fp6"), torch.randn(3, 64)
    expected = layer(x)
    with torch.cuda.device(0):
        y = layer.to("cuda:1")(x.to("cuda:1"))
    assert y.device == torch.device("cuda:1")
    assert_near(y, expected, slack=2)
