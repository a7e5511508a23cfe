"""Sends the ops that a test calls on CPU tensors to the kernels of another device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


def device_ops():
    """The ops that every device has: all public ones but quantize."""
    names = (schema.name.partition("::") for schema in torch._C._jit_get_all_schemas())
    return {
        getattr(torch.ops.torchqkern, name).default
        for namespace, _, name in names
        if namespace == "torchqkern" and name != "quantize" and not name.startswith("_")
    }


def copy_written(op, arguments, moved):
    """Brings back what `op` wrote to its moved arguments."""
    for formal, original, copy in zip(op._schema.arguments, arguments, moved, strict=False):
        if formal.alias_info and formal.alias_info.is_write:
            original.copy_(copy)


class Redirect(TorchDispatchMode):
    """Within it, `run(op, *arguments)` computes those ops."""

    def __init__(self, run):
        super().__init__()
        self.run, self.ops = run, device_ops()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a QuantTensor first becomes plain tensors
            return NotImplemented
        if op in self.ops and args[0].is_cpu:
            return self.run(op, *args)
        if op.namespace == "torchqkern" and op.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # a backward pass, which calls other ops
                return op._op_dk(_COMPOSITE, *args)
        return op(*args, **kwargs or {})
