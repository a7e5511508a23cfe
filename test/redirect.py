"""Sends the ops that a test calls on CPU tensors to the kernels of another device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


# The private ops that CUDA alone has.
CUDA_OPS = ("_backward_product", "_fused_attention_backward")


def device_ops():
    """The ops that every device has: all public ones but quantize."""
    names = (schema.name.partition("::") for schema in torch._C._jit_get_all_schemas())
    return {
        getattr(torch.ops.torchqkern, name).default
        for namespace, _, name in names
        if namespace == "torchqkern" and name != "quantize" and not name.startswith("_")
    }


def cuda_ops():
    return {getattr(torch.ops.torchqkern, name).default for name in CUDA_OPS}


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def has_kernel(name, key):
    """For this very dispatch key: a composite form does not count."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def copy_written(op, arguments, moved):
    """Brings back what `op` wrote to its moved arguments."""
    for formal, original, copy in zip(op._schema.arguments, arguments, moved, strict=False):
        if formal.alias_info and formal.alias_info.is_write:
            for target, source in zip(tensors_in(original), tensors_in(copy), strict=True):
                target.copy_(source)


class Redirect(TorchDispatchMode):
    """Within it, `run(op, *arguments)` computes those ops.

    Where it gives NotImplemented, the op's composite form runs, and sends its ops there in turn.
    """

    def __init__(self, run):
        super().__init__()
        self.run, self.ops = run, device_ops() | cuda_ops()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a QuantTensor first becomes plain tensors
            return NotImplemented
        if op in self.ops and tensors_in(args)[0].is_cpu:
            result = self.run(op, *args)
            if result is not NotImplemented:
                return result
        if op.namespace == "torchqkern" and op.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # it calls other ops, as a backward pass does
                return op._op_dk(_COMPOSITE, *args)
        return op(*args, **kwargs or {})
