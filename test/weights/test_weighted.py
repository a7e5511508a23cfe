"""The encoders that weigh errors and feed them back, judged by the layer's output."""

import pytest
import torch

import torchqkern as tq
from torchqkern._backends import cpu
from torchqkern._formats import ENCODED, lookup
from torchqkern._weights.weighted import Moments, quantize_weighted

WIDTH = 512


@pytest.fixture(scope="module")
def inputs():
    """Two samples of correlated inputs, whose sizes differ."""
    torch.manual_seed(0)
    mixing = torch.randn(64, WIDTH) / 8
    x = torch.randn(2, 2048, 64) @ mixing + 0.3 * torch.randn(2, 2048, WIDTH)
    return x * torch.randn(WIDTH).exp()


def weighted(weight, format, sums, tokens=2048):
    return quantize_weighted(weight, format, lambda _: Moments(sums, tokens))


@pytest.mark.parametrize("format", ENCODED)
def test_each_step_lowers_the_error_on_other_inputs(format, inputs):
    (seen, unseen), weight = inputs, torch.randn(37, WIDTH)
    before = weight.clone()
    results = [
        tq.quantize(weight, format),
        weighted(weight, format, seen.square().sum(0)),
        weighted(weight, format, seen.T @ seen),
    ]
    plain, weighed, fed = ((unseen @ (x.dequantize() - weight).T).norm() for x in results)
    assert weighed < plain and fed < 0.85 * weighed
    assert torch.equal(weight, before)


@pytest.mark.parametrize("isa", cpu.cpu_isas())
@pytest.mark.parametrize("format", ["q4_1", "q3_k", "q4_k", "iq4_xs", "mxfp4"])
def test_a_row_does_not_depend_on_its_lane(format, isa, inputs):
    weight, sums = torch.randn(19, WIDTH), inputs[0].square().sum(0)
    with cpu.using_cpu_isa(isa):
        whole, part = (weighted(rows, format, sums).to_ggml() for rows in (weight, weight[16:]))
    assert torch.equal(whole[16:], part)


@pytest.mark.parametrize("format", ["q4_0", "q5_1", "q2_k", "q6_k", "iq4_nl", "mxfp4", "fp6"])
def test_odd_weights_and_inputs(format, inputs):
    weight = torch.randn(4, WIDTH)
    weight[0], weight[1] = 0, 0.5
    weight[2] *= min(lookup(format).encoder.max_weight, 1e15) / weight[2].abs().max() / 2
    one_token, dead = inputs[0, :1], inputs[0] * (torch.arange(WIDTH) < 100)
    for x in (one_token, dead, dead * 0):
        result = weighted(weight, format, x.T @ x, len(x)).dequantize()
        assert not result[0].any()
        assert ((result - weight).norm(dim=1) <= 0.6 * weight.norm(dim=1)).all()
    weight[3, 3] = torch.nan
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|finite"):
        weighted(weight, format, dead.T @ dead)
