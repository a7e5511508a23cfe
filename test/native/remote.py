"""A dispatch mode that has server.cpp compute the CPU ops, so that their tests run on another CPU.

Each op first runs here, which checks its arguments and gives its outputs' shapes. The server then
overwrites every byte of those. Both have the same packed layout.
"""

import atexit
import math
import struct
import subprocess
from dataclasses import dataclass
from types import SimpleNamespace

import arm_build
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchqkern._formats import lookup

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GATINGS = ["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]
RUN_BYTES = 1 << 24


@dataclass
class Output:
    tensor: torch.Tensor


def _bytes_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def _encoded(value):
    if isinstance(value, torch.Tensor):
        is_flat = value.dtype == torch.uint8 and value.is_contiguous()
        data = value.view(-1) if is_flat else _bytes_of(value)
        runs = [(at, data[at : at + RUN_BYTES].numpy()) for at in range(0, len(data), RUN_BYTES)]
        runs = [_encoded(at) + _encoded(len(run)) + run.tobytes() for at, run in runs if run.any()]
        return b"".join([_encoded(len(data)), _encoded(len(runs)), *runs])
    if isinstance(value, str):
        return _encoded(len(value)) + value.encode()
    if isinstance(value, float):
        return struct.pack("<d", value)
    if isinstance(value, Output):
        return _encoded(value.tensor.nbytes)
    if isinstance(value, torch.dtype):
        return _encoded(DTYPES.index(value))
    return struct.pack("<q", -1 if value is None else value)


def _stack(format, tensor, rows, columns):
    return format, math.prod(tensor.shape[:-2]), rows, columns


def _scales(format, scales):
    return scales if lookup(format).has_row_scales else None


def _weight(format, packed, scales, rows, columns):
    return format, packed, _scales(format, scales), rows, columns


def _is_int8(format, activations):
    return activations == "int8" if activations else not lookup(format).is_fpx


def _experts(a, format, *rest):
    return *_weight(format, *rest), _is_int8(format, a.activations)


def _choices(a):
    return a.expert_ids.int(), *a.expert_ids.shape


def quantize(a, data, scales):
    *rows, columns = a.weight.shape
    return a.format, math.prod(rows), columns, a.weight, a.weight.dtype, data, scales


def pack(a, packed):
    return *_stack(a.format, a.data, a.data.shape[-2], a.in_features), a.data, packed


def unpack(a, data):
    return *_stack(a.format, a.packed, a.out_features, a.in_features), a.packed, data


def dequantize(a, values):
    stack = _stack(a.format, a.packed, a.out_features, a.in_features)
    return *stack, a.packed, _scales(a.format, a.scales), values, a.dtype


def linear(a, y):
    weight = _weight(a.format, a.packed, a.scales, a.out_features, a.in_features)
    tokens, int8 = math.prod(a.x.shape[:-1]), _is_int8(a.format, a.activations)
    return *weight, a.bias, a.x.dtype, a.x, y, a.x.dtype, tokens, int8


def moe_matmul(a, y):
    experts = _experts(a, a.format, a.packed, a.scales, a.out_features, a.in_features)
    return *_choices(a), *experts, a.x, a.x.dim() == 3, y, a.x.dtype


def moe_ffn(a, y):
    hidden, inner, is_fused = a.x.shape[1], a.intermediate_size, a.up is None
    gate = _experts(a, a.gate_format, a.gate, a.gate_scales, inner * (1 + is_fused), hidden)
    up = gate if is_fused else _experts(a, a.up_format, a.up, a.up_scales, inner, hidden)
    down = _experts(a, a.down_format, a.down, a.down_scales, hidden, inner)
    gating = GATINGS.index(a.activation), float(a.alpha), float(a.limit)
    layers = *gate, *up, *down, a.gate_up_bias, a.down_bias
    return *_choices(a), a.router_weights.float(), *layers, *gating, a.x, y, a.x.dtype


def kv_write(a):
    *rows, dim = a.rows.shape
    return math.prod(rows), dim, a.rows.dtype, a.format, a.rows, Output(a.cache)


def attention(a, output, logsumexp):
    batch, heads, queries, key_dim = a.query.shape
    kv_heads, length = a.key.shape[1:3]
    first = length - queries if a.causal == "lower_right" else 0
    mask = None if a.mask is None else a.mask.expand(batch, heads, queries, length)
    entry = torch.bool if mask is None else mask.dtype
    is_boolean = entry == torch.bool
    return (
        *(batch if a.query.numel() else 0, heads, kv_heads, queries, length, first),
        *(a.query.dtype, a.query, mask),
        *(a.key, a.key_format, key_dim, a.key.shape[-1] * a.key.itemsize),
        *(a.value, a.value_format, output.tensor.shape[-1], a.value.shape[-1] * a.value.itemsize),
        *(float(a.scale), float(a.softcap), is_boolean, 0 if is_boolean else entry, entry.itemsize),
        *(a.causal != "none", a.window, None if a.sinks is None else a.sinks.float()),
        *(output, logsumexp, a.logit_offsets),
    )


_OPS = quantize, pack, unpack, dequantize, linear, moe_matmul, moe_ffn, kv_write, attention
REQUESTS = {f"torchqkern::{op.__name__}": op for op in _OPS}


class Remote(TorchDispatchMode):
    def __init__(self, command):
        super().__init__()
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.server.communicate)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a QuantTensor first becomes plain tensors
            return NotImplemented
        result = func(*args, **kwargs or {})
        if request := REQUESTS.get(func.name()):
            named = {argument.name: argument.default_value for argument in func._schema.arguments}
            named |= dict(zip(named, args, strict=False)) | (kwargs or {})
            outputs = [result] if isinstance(result, torch.Tensor) else result or []
            self._call(request.__name__, request(SimpleNamespace(**named), *map(Output, outputs)))
        return result

    def _call(self, op, values):
        self.server.stdin.write(b"".join(map(_encoded, [op, torch.get_num_threads(), *values])))
        self.server.stdin.flush()
        for tensor in (value.tensor for value in values if isinstance(value, Output)):
            data = bytearray(self.server.stdout.read(tensor.nbytes))
            assert len(data) == tensor.nbytes, f"{op} ended the server: {self.server.wait()}"
            if data:
                tensor.copy_(torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape))


_servers = {}


def running(isa):
    """The mode for an ARM instruction set. A server that has crashed gives way to a new one."""
    if arm_build.needs_qemu.args[0]:
        pytest.skip(arm_build.needs_qemu.kwargs["reason"])
    if isa not in _servers or _servers[isa].server.poll() is not None:
        _servers[isa] = Remote(arm_build.command("server", isa))
    return _servers[isa]
