"""QuantExperts: gradients, state dicts, compilation, and transformers' MoE models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, assert_same, both_kinds, canonical, needs_cuda, reloaded
from tiny_models import tiny_model
from torch import nn

import torchqkern as tq
from torchqkern import reference
from torchqkern.cli._check import relative_error
from torchqkern.reference.moe import ACTIVATIONS

ops = torch.ops.torchqkern


class Block(nn.Module):
    """A router and its experts, so that x reaches the output by two paths."""

    def __init__(self, format, pair=False, **options):
        super().__init__()
        gate_up = torch.randn(4, 64, 96) / 8
        halves = tuple(tq.quantize(half, format) for half in gate_up.chunk(2, 1))
        self.router = nn.Linear(96, 4)
        self.experts = tq.nn.QuantExperts(
            halves if pair else tq.quantize(gate_up, format),
            tq.quantize(torch.randn(4, 96, 32) / 8, format),
            gate_up_bias=nn.Parameter(torch.randn(4, 64)),
            down_bias=nn.Parameter(torch.randn(4, 96)),
            **options,
        )

    def route(self, x):
        weights, ids = self.router(x).softmax(-1).topk(3)
        return ids.masked_fill(ids == 1, -1), weights

    def forward(self, x):
        return self.experts(x, *self.route(x))

    def expected(self, x):
        e = self.experts
        first = (
            (canonical(e.gate), canonical(e.up))
            if e.up is not None
            else (canonical(e.gate_up), None)
        )
        rest = canonical(e.down), e.gate_up_bias, e.down_bias, e.activation
        return reference.moe_ffn(x, *self.route(x), *first, *rest)

    def trainable(self):
        return [p for p in self.parameters() if p.requires_grad]


@both_kinds
@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_are_the_references(format, pair, activation):
    block = Block(format, pair, activation=activation)
    x, grad = (3 * torch.randn(7, 96)).requires_grad_(), torch.randn(7, 96)
    with torch.no_grad():
        plain = block(x)
    assert_same(block(x), plain)
    inputs = [x, *block.trainable()]
    assert len(inputs) == 5
    ours, expected = (torch.autograd.grad(f(x), inputs, grad) for f in (block, block.expected))
    for a, b in zip(ours, expected, strict=True):
        assert_near(a, b)


def test_second_derivatives():
    block, x = Block("fp6"), torch.randn(7, 96, requires_grad=True)

    def curvature(function):
        (grad,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.sum(), x)[0]

    assert_near(curvature(block), curvature(block.expected))


@both_kinds
@pytest.mark.parametrize("shape", [(5, 64), (5, 2, 64)])
def test_the_gradient_of_moe_matmul(format, shape):
    weight, ids = tq.quantize(torch.randn(3, 20, 64), format), torch.randint(-1, 3, (5, 2))
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(5, 2, 20)
    results = tq.moe_matmul(x, weight, ids), reference.moe_matmul(x, ids, *canonical(weight))
    assert_near(*(torch.autograd.grad(y, x, grad)[0] for y in results))


@both_kinds
@pytest.mark.parametrize("pair", [False, True])
def test_state_dicts_copies_and_casts(format, pair):
    block, other, x = Block(format, pair), Block(format, pair), torch.randn(7, 96)
    names = ["gate", "up"] if pair else ["gate_up"]
    assert list(block.experts.state_dict()) == [*names, "down", "gate_up_bias", "down_bias"]
    with torch.inference_mode():
        other.load_state_dict(reloaded(block.state_dict(), weights_only=True))
    for twin in (other, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_same(twin(x), block(x))
    ids, weights = block.route(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = block.experts(x, ids, weights)
    assert_same(y, other.bfloat16().experts(x.bfloat16(), ids, weights))
    y.sum().backward()
    assert block.experts.down_bias.grad.dtype == torch.float32


@both_kinds
def test_compile_with_dynamic_shapes_and_gradients(format):
    torch.compiler.reset()
    block = Block(format, pair=format == "q4_0", activation="clamped_swiglu", limit=2.0)
    compiled = torch.compile(block, backend="aot_eager", dynamic=True, fullgraph=True)
    for tokens in (1, 2, 9, 257):
        x = torch.randn(tokens, 96, requires_grad=True)
        ours, eager = compiled(x), block(x)
        assert_same(ours, eager)
        grads = (torch.autograd.grad(y.sum(), [x, *block.trainable()]) for y in (ours, eager))
        for a, b in zip(*grads, strict=True):
            assert_near(a, b)


def test_inductor_gives_the_eager_result():
    torch.compiler.reset()
    block = Block("q4_0")
    compiled = torch.compile(block.experts, dynamic=True, fullgraph=True)
    with torch.no_grad():
        for x in (torch.randn(1, 96), torch.randn(9, 96)):
            assert_same(compiled(x, *block.route(x)), block(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, shapes = Block("q4_0"), [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(
        block, (torch.randn(5, 96),), dynamic_shapes=shapes, strict=strict
    )
    x = torch.randn(11, 96)
    for variant in (program, program.run_decompositions()):
        assert [node.target for node in variant.graph.nodes].count(ops.moe_ffn.default) == 1
        assert_near(variant.module()(x), block(x))


def test_experts_kept_on_the_cpu_follow_a_dtype_and_no_device():
    block = Block("q4_0")
    block.experts.keep_on_cpu = True
    values = block.experts.down.dequantize()
    block.to("meta", torch.bfloat16)
    kept = set(block.experts.parameters())
    assert all(p.is_cpu == (p in kept) and p.dtype == torch.bfloat16 for p in block.parameters())
    assert_same(block.experts.down.dequantize(torch.float32), values)


def test_experts_kept_on_the_cpu_follow_the_autocast_of_their_input():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    experts = Block("q4_0").experts
    experts.keep_on_cpu = True
    x, routing = torch.randn(7, 96), (torch.zeros(7, 1).long(), torch.ones(7, 1))
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            y = experts(x.as_subclass(Elsewhere), *routing)
            assert_same(y.as_subclass(torch.Tensor), experts(x, *routing))


@needs_cuda
@pytest.mark.parametrize("keep_on_cpu", [False, True])
def test_experts_in_a_model_on_cuda(keep_on_cpu):
    block, x = Block("fp6"), torch.randn(7, 96)
    expected = block(x)
    block.experts.keep_on_cpu = keep_on_cpu
    y = block.cuda()(x.cuda())
    assert y.is_cuda and block.experts.down.is_cpu == keep_on_cpu
    assert_near(y, expected, slack=3)


MODELS = {
    "mixtral": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"tie_word_embeddings": False},
    "gpt_oss": {"intermediate_size": 64},
}


def moe_model(kind, **changes):
    model = tiny_model(kind, experts_implementation="eager", **MODELS[kind] | changes)
    # Large enough for clamps to bite, and on a grid that fp4_e3m0 holds exactly in either layout.
    for module in experts_of(model):
        for p in module.parameters():
            p.data = torch.randint(-1, 2, p.shape) * 0.5
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@pytest.mark.parametrize("kind", MODELS)
def test_a_transformers_model_computes_what_it_did(kind):
    model = moe_model(kind)
    twin, ids = copy.deepcopy(model), torch.randint(99, (2, 9))
    report = tq.quantize_(model, "fp4_e3m0", filter=lambda module, name: name.endswith(".experts"))
    assert [layer.format for layer in report.layers if ".experts." in layer.name] == [
        "fp4_e3m0"
    ] * 4
    assert all(isinstance(experts, tq.nn.QuantExperts) for experts in experts_of(model))
    losses = [one(ids, labels=ids).loss for one in (model, twin)]
    tables = [one.get_input_embeddings().weight for one in (model, twin)]
    assert_near(model(ids).logits, twin(ids).logits)
    assert_near(*torch.autograd.grad(losses, tables), slack=10)


@pytest.mark.parametrize("kind", MODELS)
def test_a_whole_bf16_model_keeps_its_routers_and_generates(kind):
    model, other = moe_model(kind).bfloat16(), moe_model(kind).bfloat16()
    ids = torch.randint(99, (2, 9))
    before = model(ids).logits
    tq.quantize_(model, "q6_k")
    floats = {name for name, p in model.named_parameters() if not isinstance(p, tq.QuantTensor)}
    for name, p in model.named_parameters():
        stays = p.dim() == 1 or "bias" in name or "embed" in name or "router" in name
        assert (name in floats) == (stays or name.endswith("gate.weight")), name
    assert relative_error(model(ids).logits, before) < 0.3  # a changed route is a large error
    tq.quantize_(other, "q6_k")
    other.load_state_dict(reloaded(model.state_dict()))
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert_same(other.generate(ids, **options), model.generate(ids, **options))
    assert {layer.note for layer in tq.quantize_(model, "q4_0").layers if layer.format} == {
        "already quantized"
    }


def test_a_transformers_model_compiles_whole():
    torch.compiler.reset()
    model, ids = moe_model("granitemoe"), torch.randint(99, (2, 9))
    tq.quantize_(model, "fp6")
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_near(compiled(ids, use_cache=False).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu", "relu"),
        ("swish", "silu"),
        ("gelu_10", None),
        ("relu2", None),
        ("prelu", None),
    ],
)
def test_the_activation_is_recognized_or_the_experts_stay_float(theirs, ours):
    model = moe_model("mixtral", hidden_act=theirs)
    report = tq.quantize_(model, "q8_0")
    assert getattr(experts_of(model)[0], "activation", None) == ours
    for layer in report.layers:
        assert bool(layer.note) == (ours is None and ".experts." in layer.name)


def test_an_overridden_gate_is_noticed():
    experts = experts_of(moe_model("mixtral"))[0]
    experts._apply_gate = lambda t: F.silu(t[:, :96].clamp(max=100)) * t[:, 96:]
    notes = [layer.note for layer in tq.quantize_(experts, "q8_0").layers]
    assert notes == ["its activation has no kernel"] * 2


def test_each_weight_falls_back_by_its_own_width():
    model = moe_model("mixtral", hidden_size=256, num_hidden_layers=1)
    tq.quantize_(model, "q4_k")
    assert repr(experts_of(model)[0]) == (
        "TransformersExperts(num_experts=4, hidden_size=256, intermediate_size=96, gate_up=q4_k, "
        "down=q5_0, activation=silu)"
    )
    model = moe_model("mixtral", intermediate_size=40)
    tq.quantize_(model, "q4_0")
    assert not isinstance(experts_of(model)[0], tq.nn.QuantExperts)


def test_the_sentinel_id_contributes_zero():
    experts = experts_of(moe_model("mixtral"))[0]
    args = torch.randn(3, 64), torch.tensor([[0, 4], [4, 4], [3, 1]]), torch.rand(3, 2)
    expected = experts(*args)
    tq.quantize_(experts, "q8_0")
    assert_near(experts(*args), expected, "int8", slack=3)


def test_a_failure_in_the_experts_leaves_the_model_unchanged():
    model = moe_model("gpt_oss")
    experts_of(model)[1].down_proj.data[3, 2, 1] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"cannot quantize model\.layers\.1\.mlp\.experts"):
        tq.quantize_(model, "q4_0")
    assert_same(model.state_dict(), before)


def test_a_router_that_is_a_linear_stays_float():
    assert [layer.note for layer in tq.quantize_(Block("q4_0"), "q4_0").layers][:1] == [
        "routers stay in floating point"
    ]
