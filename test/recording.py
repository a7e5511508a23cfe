"""A CUDA graph for the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchqkern.hf import _replay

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
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Recordings(list):
    """Of the decode steps that are recorded: on CUDA as graphs, and on the CPU as lists of ops."""

    replays = 0

    def recorder_for(self, device, real=_replay.recorder_for):
        def record(run):
            first, replay = (real(device) or self.on_the_cpu)(run)
            self.append(None)

            def counted():
                self.replays += 1
                return replay()

            return first, counted

        return record

    def on_the_cpu(self, run):
        first = run()
        with RecordedGraph() as graph:
            result = run()
        return first, lambda: (graph.replay(), result)[1]
