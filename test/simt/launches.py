"""A list of all that some code would put on a GPU's stream; see Emulator.launches."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_VIEWING = ("_unsafe_view", "lift_fresh")


class Launch(NamedTuple):
    op: str  # ours, such as "rope_write", or torch's, such as "aten::clone"
    kind: str  # "early" for a kernel that may start early; or "kernel", "memset", "copy", "torch"


class TorchLaunches(TorchDispatchMode):
    """Calls `note` with a Launch for each of torch's own ops that does any work."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a QuantTensor first becomes plain tensors
            return NotImplemented
        with self:  # `to` and `contiguous` copy only at times
            result = op.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs or {})
        is_idle = op.is_view or op._opname in _ALLOCATING + _VIEWING
        is_empty = all(isinstance(t, torch.Tensor) and not t.numel() for t in tree_leaves(result))
        if op.namespace == "aten" and not is_idle and not is_empty:
            self.note(Launch(op.name().partition(".")[0], "torch"))
        return result
