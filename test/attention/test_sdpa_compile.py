"""Attention and its caches under torch.compile and torch.export."""

import pytest
import torch
from support import assert_near, assert_same
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right

import torchqkern as tq

randn = torch.randn
sdpa = tq.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@torch._dynamo.config.patch(recompile_limit=2)  # torch itself sets a size of 1 apart
def test_inductor_with_dynamic_shapes_gives_the_eager_result_and_gradients():
    module = tq.nn.Attention(is_causal=True, enable_gqa=True, softcap=3.0, window=4, sinks=randn(6))
    compiled = torch.compile(module, dynamic=True, fullgraph=True)
    for queries, keys in [(5, 9), (1, 9), (2, 40), (257, 257)]:
        shapes = (2, 6, queries, 16), (2, 3, keys, 16), (2, 3, keys, 16), (queries, keys)
        inputs = [randn(shape, requires_grad=True) for shape in shapes]
        results = []
        for function in (compiled, module):
            y = function(*inputs)
            results.append([y, *torch.autograd.grad(y.square().sum(), [*inputs, module.sinks])])
        for ours, eager in zip(*results, strict=True):
            assert_same(ours, eager)


@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        ((), (), {}),
        ((6,), (2, 3), {"enable_gqa": True, "attn_mask": randn(5, 7) > 0}),
        ((2, 3, 4), (3, 1), {"softcap": 2.0}),
        ((2, 4), (2, 4), {"dropout_p": 1e-12, "is_causal": True}),
    ],
)
def test_broadcasting_and_dropout_compile(query, key, options):
    compiled = torch.compile(sdpa, backend="eager", dynamic=True, fullgraph=True)
    inputs = randn(*query, 5, 8), randn(*key, 7, 8), randn(*key, 7, 9)
    assert_near(compiled(*inputs, **options), sdpa(*inputs, **options))


def test_a_causal_bias_compiles():
    def attend(query, key, bias):
        return sdpa(query, key, key, bias, window=3)

    inputs = randn(1, 2, 5, 8), randn(1, 2, 7, 8), causal_lower_right(5, 7)
    assert_same(torch.compile(attend, backend="eager", fullgraph=True)(*inputs), attend(*inputs))


def test_quantized_keys_and_values_are_arguments():
    compiled = torch.compile(sdpa, backend="aot_eager", dynamic=True, fullgraph=True)
    cache = tq.KVCache(2, 2, 80, "q4_0", "q8_0", rotate=True)
    for count in (5, 1):
        cache.append(randn(2, 2, count, 80), randn(2, 2, count, 80))
        inputs = randn(2, 2, 3, 80), cache.keys, cache.values
        assert_same(compiled(*inputs), sdpa(*inputs))
        key = tq.quantize(randn(2, 2, count, 64), "q5_0")
        inputs = randn(2, 2, 3, 64), key, key.clone()
        assert_same(compiled(*inputs), sdpa(*inputs))


@pytest.mark.parametrize(("window", "backend"), [(None, "eager"), (20, "aot_eager")])
def test_a_decode_step_compiles_with_its_cache(window, backend):
    def step(cache, query, key):
        cache.append(key, -key)
        return cache.attend(query, softcap=5.0)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    caches = [tq.KVCache(1, 2, 80, "q4_0", window=window, rotate=True) for _ in range(2)]
    for count, function in [(10, step)] + [(1, compiled)] * 80:
        query, key = randn(1, 4, count, 80), randn(1, 2, count, 80)
        assert_same(function(caches[0], query, key), step(caches[1], query, key))
    assert counter.frame_count <= 6  # past 8, torch.compile gives up


def test_export_keeps_the_op_with_dynamic_lengths():
    module = tq.nn.Attention(is_causal=True, enable_gqa=True, softcap=3.0, sinks=randn(4))
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    example = randn(1, 4, 5, 8), randn(1, 2, 7, 8), randn(1, 2, 7, 8)
    shapes = [{2: queries}, {2: keys}, {2: keys}]
    program = torch.export.export(module, example, dynamic_shapes=shapes).run_decompositions()
    assert torch.ops.torchqkern.attention.default in [node.target for node in program.graph.nodes]
    inputs = randn(1, 4, 20, 8), randn(1, 2, 33, 8), randn(1, 2, 33, 8)
    assert_same(program.module()(*inputs), module(*inputs))
