"""One captured decode step of a whole model serves the steps after it, as docs/cuda.md says."""

import pytest
import torch
import transformers
from support import assert_near
from tiny_models import ARCHITECTURES, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchqkern as tq
import torchqkern.hf

aten = torch.ops.aten


def waits_for_the_device(func, args):
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return func is aten.lift_fresh.default or not tags.isdisjoint(func.tags)


class RecordedGraph(TorchDispatchMode):
    """A CUDA graph for the CPU: it replays the ops on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a subclass first becomes plain tensors
            return NotImplemented
        assert not waits_for_the_device(func, args), func
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_one_graph_serves_every_step_of_a_static_cache(architecture, device):
    slides = architecture in ("gemma2", "gpt_oss")
    model = tiny_model(architecture, **{"sliding_window": 6} if slides else {})
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "fp6")
    tokens = torch.arange(12, device=device)[None]
    expected = model.to(device)(tokens).logits

    if slides:  # StaticCache would count the positions of those layers on the host
        cache = transformers.Cache(layers=[transformers.StaticLayer(12) for _ in range(2)])
    else:
        cache = transformers.StaticCache(model.config, max_cache_len=12)
    for part in tokens[:, :4].split(3, 1):
        model(part, cache=cache)
    token = tokens[:, 4:5].clone()
    on_cuda = device.type == "cuda"
    graph = torch.cuda.CUDAGraph() if on_cuda else RecordedGraph()
    with torch.cuda.graph(graph) if on_cuda else graph:
        logits = model(token, cache=cache).logits
    if on_cuda:  # where capturing runs nothing
        graph.replay()
    for position in range(5, 12):
        token.copy_(tokens[:, position, None])
        graph.replay()
        assert_near(logits[:, 0], expected[:, position], slack=10)
