"""Quantized models in other processes."""

import torch
import torch.multiprocessing as mp
from support import assert_same, quant_linear
from torch.utils.data import DataLoader

import torchqkern as tq


def serve(model, inbox, outbox):
    assert model[0].weight is model[1].weight and isinstance(model[0].weight, torch.nn.Parameter)
    for x, layer in iter(inbox.get, None):
        outbox.put(layer(model(x)).detach().numpy())


def test_a_spawned_process_shares_the_weights():
    model = torch.nn.Sequential(*(quant_linear("fp6", "cpu", 64, 64) for _ in range(2)))
    model[1].weight, model[1].activations = model[0].weight, "int8"
    context, x, layer = mp.get_context("spawn"), torch.randn(3, 64), quant_linear("q4_0")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=serve, args=(model, inbox, outbox), daemon=True)
    child.start()
    for _ in range(2):
        inbox.put((x, layer))
        assert_same(torch.from_numpy(outbox.get(timeout=120)), layer(model(x)))
        model[0].weight.copy_(torch.randn(64, 64))
    inbox.put(None)
    child.join()
    assert child.exitcode == 0


def test_a_data_loaders_worker_runs_a_layer_and_returns_a_weight():
    def work(x):
        return tq.quantize(layer(x), "fp6")

    layer, batches = quant_linear("q4_0").requires_grad_(False), list(torch.randn(2, 5, 64))
    options = {"collate_fn": work, "multiprocessing_context": "fork", "timeout": 120}
    for x, weight in zip(batches, DataLoader(batches, None, num_workers=1, **options), strict=True):
        assert_same(weight.dequantize(), work(x).dequantize())
