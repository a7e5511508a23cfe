"""opcheck, torch.compile and torch.export."""

import io

import pytest
import torch
import torch.nn.functional as F
from redirect import CUDA_OPS
from support import (
    assert_near,
    assert_same,
    both_kinds,
    every_format,
    quant_linear,
    random_canonical,
    random_weight,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import torchqkern as tq
from torchqkern._formats import ENCODED

ops = torch.ops.torchqkern


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def samples(format, device, k=256):
    """Arguments for each op that `device` has."""
    data, scales = (t.to(device) for t in random_canonical(format, 19, k))
    packed = ops.pack(data, format, k)
    weight, sizes = (packed, scales), (format, 19, k)

    def randn(*shape):
        return torch.randn(shape, device=device)

    def floats(*shape):
        return randn(*shape).requires_grad_()

    def integers(*lists):
        return [torch.tensor(values, device=device) for values in lists]

    def stack(n, k):
        experts, _ = random_weight(format, 3, n, k, device=device)
        return experts._packed, experts._scales, format

    def blocks(*shape):
        return ops.quantize(torch.randn(*shape, 64), "q4_1")[0].to(device)

    rows, ids, slots = integers([[18, 0]], [[2, -1], [0, 2]], [9, 0])
    ffn_weights = (*stack(k, k), *stack(k, k), *stack(k, k))
    query, keys, values = floats(2, 4, 3, 64), blocks(2, 2, 5), floats(2, 2, 5, 8)
    mask_and_sinks, options = (floats(3, 5), floats(4)), (0.1, 2.0, "lower_right", 4)
    backward = [randn(2, 4, 3, 8), randn(2, 4, 3), query, keys, values, *mask_and_sinks]
    backward = [x.detach() for x in backward] + [randn(2, 4, 3)]
    pools = keys, values.detach(), "q4_1", "f32"
    tables = integers([[1, 0]], [0, 3], [7])
    quantizes = device.type == "cpu" and format in ENCODED
    cpu_alone = {"quantize": (randn(2, 19, k), format)} if quantizes else {}
    return cpu_alone | {
        "pack": (data, format, k),
        "unpack": (packed, *sizes),
        "dequantize": (*weight, *sizes, torch.bfloat16),
        "embedding": (rows, *weight, *sizes, torch.float16),
        "linear": (floats(2, 3, k), *weight, floats(19), *sizes),
        "_linear_backward": (floats(3, 19), *weight, *sizes, None),
        "attention": (query, keys, values, "q4_1", "f32", *mask_and_sinks, *options),
        "_attention_backward": (*backward, "q4_1", "f32", *options, [True, False] + [True] * 4),
        "paged_attention": (randn(3, 4, 64), *pools, *tables, None, 0.1, 2.0, 0),
        "kv_write": (blocks(2, 5), randn(2, 5, 64), "q4_1"),
        "kv_write_slots": (blocks(2, 2, 5), randn(2, 2, 64), slots, "q4_1"),
        "kv_read": (values, "f32", torch.bfloat16),
        "hadamard": (floats(3, 96), 32),
        "moe_matmul": (floats(2, k), ids, *stack(19, k), 19, k),
        "_moe_matmul_backward": (floats(2, 2, 19), ids, *stack(19, k), 19, k, None),
        "moe_ffn": (floats(2, k), ids, floats(2, 2), *ffn_weights, floats(3, 2 * k), None, k),
    }


def test_every_op_has_a_sample():
    names = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("torchqkern::")}
    # test/ops runs opcheck on the public ones, and test/gpu has the others.
    elsewhere = {"fused_linear", "fused_moe_ffn", "add_norm", "rope", "rope_write", "route"}
    elsewhere |= {"causal_conv", "gated_delta", "_moe_ffn_on_host", *CUDA_OPS}
    expected = samples("q4_0", torch.device("cpu")).keys() | elsewhere
    assert names == {f"torchqkern::{name}" for name in expected}


@both_kinds
def test_opcheck(format, device):
    for name, args in samples(format, device).items():
        results = torch.library.opcheck(getattr(ops, name).default, args)
        assert set(results.values()) == {"SUCCESS"}, name


@every_format
def test_fake_kernels_give_the_real_shapes(format, device):
    for name, args in samples(format, device, 77 if format.startswith("fp") else 512).items():
        real = getattr(ops, name)(*args)
        with FakeTensorMode() as mode:
            fakes = [mode.from_tensor(a) if isinstance(a, torch.Tensor) else a for a in args]
            fake = getattr(ops, name)(*fakes)
        for a, b in zip(*(tree_leaves([] if r is None else r) for r in (real, fake)), strict=True):
            assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device), name


def tied_model(format, device):
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 50))
    model[3].weight = model[0].weight
    tq.quantize_(model.to(device), format)
    return model


@both_kinds
def test_inductor_with_dynamic_shapes_gives_the_eager_result(format, device):
    layer = quant_linear(format, device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for tokens in (1, 2, 9, 257):
            x = torch.randn(tokens, 64, device=device)
            assert_same(compiled(x), layer(x))
        assert counter.frame_count <= 2  # torch itself sets a size of 1 apart
        layer.load_state_dict(quant_linear(format, device).state_dict())
        assert_same(compiled(x), layer(x))
        layer.bfloat16()
        assert_same(compiled(x.bfloat16()), layer(x.bfloat16()))


@both_kinds
@pytest.mark.parametrize("function", [tq.linear, F.linear])
def test_compiled_functions_take_a_weight_as_an_argument(format, function, device):
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for tokens, n in [(1, 40), (5, 40), (5, 24)]:
        weight = quant_linear(format, device, out_features=n).weight.detach()
        x = torch.randn(tokens, 64, device=device)
        assert_same(compiled(x, weight), function(x, weight))


@both_kinds
@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_gradients(format, autocast, device):
    layer = quant_linear(format, device)
    x = torch.randn(5, 64, device=device, requires_grad=True)
    results = []
    for model in (layer, torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            y = model(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, layer.bias))))
    assert_same(*results)


@both_kinds
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tied_model_compiles_and_converts_afterwards(format, mode, device):
    model, ids = tied_model(format, device), torch.randint(50, (2, 7), device=device)
    with mode():
        compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
        assert_same(compiled(ids), model(ids))
    assert model.bfloat16()(ids).dtype == torch.bfloat16
    assert model[0].weight is model[3].weight


@both_kinds
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_our_ops_and_survives_a_file(format, strict, device):
    model, ids = tied_model(format, device), torch.randint(50, (5,), device=device)
    shapes = [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(model, (ids,), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for variant in (program, torch.export.load(file), program.run_decompositions()):
        targets = [node.target for node in variant.graph.nodes]
        assert (targets.count(ops.linear.default), targets.count(ops.embedding.default)) == (2, 1)
        for tokens in (1, 9):
            ids = torch.randint(50, (tokens,), device=device)
            assert_near(variant.module()(ids), model(ids))
