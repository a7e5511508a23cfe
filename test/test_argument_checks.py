"""Fake kernels and Metal accept just what the CPU does, and refuse the rest in the same words."""

import math
import re

import pytest
import torch
from support import error_of, random_canonical, random_weight
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from torchqkern._backends.layout import packed_shape
from torchqkern._backends.mps.ops import KERNELS
from torchqkern._formats import FPX, GGML, lookup

ops = torch.ops.torchqkern

# Only a kernel that reads its tensors can raise these.
ABOUT_CONTENTS = re.compile(
    r"key_lengths\[|block_table\[|query_starts must (begin|rise|end)|slots must be (below|distinct)"
)


def weight(format, *shape):
    tensor, _ = random_weight(format, *shape)
    return tensor._packed, tensor._scales, *tensor._description


def sound_calls():
    x, ids = torch.ones(3, 64), torch.zeros(3, 2, dtype=torch.int64)
    matrix, stack = weight("fp6_e3m2", 40, 64), weight("q4_0", 4, 64, 64)
    cache = random_canonical("q8_0", 2, 2, 5, 64)[0], torch.ones(2, 2, 5, 8).half(), "q8_0", "f16"
    paging = torch.tensor([[0, 1], [1, 0]]), torch.tensor([0, 1, 3]), torch.tensor([7, 2])
    biases, sinks = (torch.ones(4, 128), torch.ones(4, 64)), torch.ones(4)
    ffn = x, ids, ids.float(), *stack[:3] * 3, *biases, 64
    mask, query = torch.ones(4, 3, 5), torch.ones(2, 4, 3, 64)
    seen = torch.ones(2, 8, dtype=torch.bool)
    rope = x, x[:, :4], x[:, :4], 4, 2, x[0, :8], x[0, :8], 1e-5, 0.0
    pools, balance = (random_canonical("q8_0", 2, 2, 5, 32)[0], cache[1]), torch.ones(3, 2, 16)
    packed, scales, *_ = map(list, zip(matrix, weight("q4_0", 40, 64), strict=True))
    gate_up = packed, scales, [None, torch.ones(40)], "fp6_e3m2 q4_0", [40, 40], 64
    tokens, per_head = torch.ones(2, 3, 24), torch.ones(2, 3, 2)
    delta = tokens, tokens[..., :8], per_head, per_head, torch.ones(2, 2, 4, 4)
    return [
        ("quantize", torch.ones(4, 64), "q4_0"),
        ("pack", torch.ones(4, 36, dtype=torch.uint8), "q4_0", 64),
        ("unpack", matrix[0], *matrix[2:]),
        ("dequantize", *stack, torch.float16),
        ("embedding", ids, *matrix, torch.float32),
        ("linear", x, *matrix[:2], torch.ones(40), *matrix[2:], None),
        ("moe_matmul", x, ids, *stack, "float"),
        ("moe_matmul", torch.ones(3, 2, 64), ids, *stack, None),
        ("moe_ffn", *ffn, "silu", 1.702, 7.0, None),
        ("moe_ffn", *ffn, "clamped_swiglu", 1.0, 2.0, None),
        ("attention", query, *cache, mask, sinks, 0.1, 0.0, "none", 0, torch.ones(2, 4, 3)),
        (
            "paged_attention",
            torch.ones(3, 4, 64),
            *cache,
            *paging,
            sinks,
            0.1,
            3.0,
            2,
            seen,
            torch.ones(3, 4),
            4,
        ),
        ("kv_write", cache[0][:, :, 1:4], torch.ones(2, 2, 3, 64), "q8_0"),
        ("kv_write_slots", cache[1], torch.ones(2, 2, 8), torch.tensor([0, 9]), "f16"),
        ("kv_read", cache[0], "q8_0", torch.float32),
        ("hadamard", x, 32),
        ("add_norm", x, x, x[0], 1e-5, x[0], 1e-6, 1.0, 0.5),
        ("rope", *rope),
        (
            "rope_write",
            *rope,
            *pools,
            torch.tensor([4, -1, 0]),
            "q8_0",
            "f16",
            balance,
            32,
            4,
            True,
        ),
        ("route", x, x[0], 1e-5, 0.0, torch.ones(5, 64).half(), 2, True, x[:1]),
        ("fused_linear", x, *gate_up, x[0], 1e-5, 1.0, "silu", x[:, :40], 0.5, None),
        ("fused_moe_ffn", *ffn, "silu", 1.702, 7.0, None, x, 0.5, x, x[:, 0]),
        ("causal_conv", tokens, torch.ones(2, 8, 3), torch.ones(8, 1, 3), x[0, :8], True, True),
        ("gated_delta", *delta, x[0, :2], x[0, :2].half(), x[0, :4], 1e-5),
    ]


def variations(value):
    """Arguments of the same kind as `value`: most are wrong, and some are not."""
    if isinstance(value, torch.Tensor):
        yield from (value.to(t) for t in (torch.int8, torch.bfloat16, torch.int32, torch.bool))
        yield from (value[None], *value[:1], value.new_ones(()), value[:1].expand(value.shape))
        yield value.transpose(0, -1).contiguous().transpose(0, -1)
        for dim in range(value.dim()):
            yield value.narrow(dim, 0, max(value.shape[dim] - 1, 0))
            yield torch.cat([value] * 10, dim)
    elif isinstance(value, list):
        yield from ([], value[:1], value * 2)
        yield from ([*value[:-1], last] for last in variations(value[-1]))
    elif isinstance(value, torch.dtype):
        yield from (torch.float64, torch.uint8, torch.bfloat16)
    elif isinstance(value, float):
        yield from (math.nan, math.inf, -1.0, 0.0, 1e-31, 1e31, 1e39)
    elif isinstance(value, int):
        yield from (-1, 0, 3, value + 1, value + 32, value + 2**32)
    else:
        yield from ("", "fp6", "Q4_0", "q4_k", "iq4_nl", "bf16", "gelu", "upper_left")


every_call = pytest.mark.parametrize("call", sound_calls(), ids=lambda call: call[0])


def like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda t: like(t, device), arguments)


def described(results):
    return tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), results)


def test_every_op_has_a_call():
    names = {n for n in torch._C._dispatch_get_all_op_names() if re.match("torchqkern::[a-z]", n)}
    assert names == {f"torchqkern::{call[0]}" for call in sound_calls()}


@every_call
def test_each_argument_in_turn(call):
    name, *sound = call
    op, refused = getattr(ops, name), 0
    for position, value in enumerate(sound):
        for other in [value, *variations(value)]:
            changed = [*sound[:position], other, *sound[position + 1 :]]
            try:
                results = op(*changed)
            except RuntimeError as error:
                if ABOUT_CONTENTS.match(str(error)):
                    continue
                assert error_of(op, *on("meta", changed)) == f"RuntimeError: {error}"
                if name in KERNELS:
                    assert error_of(KERNELS[name], *changed) == f"RuntimeError: {error}"
                refused += 1
            else:
                assert described(op(*on("meta", changed))) == described(results)
    assert refused > 8


@every_call
def test_each_tensor_on_another_device_is_refused(call):
    name, *sound = call
    op = getattr(ops, name).default
    tensors = [i for i, value in enumerate(sound) if isinstance(value, torch.Tensor)]
    for i in tensors if len(tensors) > 1 else []:
        with FakeTensorMode():
            changed = on("cpu", sound)
            changed[i] = like(sound[i], "cuda:1")
            with pytest.raises(
                RuntimeError, match=r"must be on .*(cuda:1; got cpu|cpu; got cuda:1)"
            ):
                op(*changed)


@pytest.mark.parametrize("format", [f for f in GGML + FPX if len(lookup(f).backends) == 3])
def test_a_traced_weight_has_its_devices_layout(format):
    spec = lookup(format)
    with FakeTensorMode():
        for device, other in [("cuda", "cpu"), ("mps", "cuda"), ("cpu", "cuda")]:
            data = torch.empty(40, spec.row_bytes(256), dtype=torch.uint8, device=device)
            assert ops.unpack(ops.pack(data, format, 256), format, 40, 256).shape == data.shape
            foreign = data.new_empty(packed_shape(spec, 40, 256, torch.device(other)))
            assert "must come from torchqkern.pack" in error_of(
                ops.unpack, foreign, format, 40, 256
            )


def test_symbolic_sizes_are_checked_and_stay_symbolic():
    packed, scales, *description = weight("q4_0", 40, 64)
    shapes, inputs = ShapeEnv(), (torch.ones(3, 64), torch.ones(3, 32), packed, scales)
    with FakeTensorMode(shape_env=shapes) as mode:
        x, narrow, *tensors = (mode.from_tensor(t, static_shapes=False) for t in inputs)
        rest = *tensors, None, *description
        assert isinstance(ops.linear(x, *rest).shape[0], torch.SymInt)
        assert "in_features, got (3, 32)" in error_of(ops.linear, narrow, *rest)
        unknown = x[x[:, 0] > 0]
        assert ops.linear(unknown, *rest).shape == (unknown.shape[0], 40)
