"""The fused backward pass of attention, and which calls take it."""

import math

import pytest
import torch
from attention_op_support import attention
from attentions import Gradients
from matmuls import both_halves
from support import assert_same


@both_halves
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 96), (200, 256)])
def test_every_size_with_every_option(gpu, dtype, dim, value_dim):
    options = {"causal": "lower_right", "window": 90, "softcap": 2, "sinks": torch.randn(6)}
    case = Gradients(gpu, 37, 150, dim, dtype, value_dim=value_dim, heads=(6, 2), **options)
    assert case.is_right(case.run())


@pytest.mark.parametrize("causal", ["none", "upper_left", "lower_right"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (70, 200), (140, 65)])
def test_ragged_lengths_with_unseen_keys_and_empty_rows(gpu, causal, queries, keys):
    case = Gradients(gpu, queries, keys, 32, torch.float16, heads=(2, 1), batch=2, causal=causal)
    assert case.is_right(case.run())


@both_halves
def test_hidden_nans_reach_no_gradient(gpu, dtype):
    sinks = torch.tensor([-math.inf, 1, 0, 2])
    case = Gradients(gpu, 40, 100, 64, dtype, softcap=20, sinks=sinks)
    case.hide_and_poison(hidden := torch.arange(100) % 7 == 3)
    case.options["mask"] = case.options["mask"] & (torch.arange(40) != 4)[:, None]
    results = case.run()
    assert case.is_right(results)
    assert not any(grad[:, :, hidden].any() for grad in results[1:3])


def test_the_kernel_takes_16_bits_and_tiles_take_the_rest(emulator):
    def takes_tiles(dim, dtype, card="H100", **options):
        emulator.use(card)
        case = Gradients(emulator, 5, 9, dim, dtype, **options)
        with emulator.launches() as launches:
            results = case.run()
        assert dtype == torch.float32 or case.is_right(results)
        return "kv_read" in {launch.op for launch in launches}

    assert not takes_tiles(128, torch.bfloat16, mask=torch.rand(9) > 0.3)
    assert not takes_tiles(64, torch.float16, "T4")
    assert takes_tiles(64, torch.float32) and takes_tiles(36, torch.float16)
    assert takes_tiles(64, torch.float16, mask=torch.randn(9))
    assert takes_tiles(256, torch.float16, "RTX4090")


def test_the_query_alone_and_an_output_that_is_changed_in_place(emulator):
    case = Gradients(emulator, 5, 9, 32, torch.float16)
    case.grads[1].zero_()
    query = case.query.clone().requires_grad_()
    with emulator.running():
        output, _ = attention(query, *case.cache, case.formats)
        (grad,) = torch.autograd.grad(output.add_(3), query, case.grads[0])
    assert_same(grad, case.run()[0])
