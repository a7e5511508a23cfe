"""Metal accepts just what the CPU accepts, and refuses the rest in the same words."""

import math
import re

import pytest
import torch
from attention_op_support import random_rows
from support import error_of, random_weight

from torchqkern._backends.mps import arguments
from torchqkern._backends.mps.ops import KERNELS

ops = torch.ops.torchqkern

# A GPU would have to wait to raise these. The tests of each op show what it does instead.
ABOUT_CONTENTS = re.compile(
    r"key_lengths\[|block_table\[|query_starts must (begin|rise|end)|slots must be (below|distinct)"
)


def weight(format, *shape):
    tensor, _ = random_weight(format, *shape)
    return tensor._packed, tensor._scales, *tensor._description


def sound_calls():
    x, ids = torch.ones(3, 64), torch.zeros(3, 2, dtype=torch.int64)
    matrix, stack = weight("fp6_e3m2", 40, 64), weight("q4_0", 4, 64, 64)
    cache = random_rows("q8_0", 2, 2, 5, 64), random_rows("f16", 2, 2, 5, 8), "q8_0", "f16"
    paging = torch.tensor([[0, 1], [1, 0]]), torch.tensor([0, 1, 3]), torch.tensor([7, 2])
    biases, sinks = (torch.ones(4, 128), torch.ones(4, 64)), torch.ones(4)
    ffn = x, ids, ids.float(), *stack[:3] * 3, *biases, 64
    mask, query = torch.ones(4, 3, 5), torch.ones(2, 4, 3, 64)
    seen = torch.ones(2, 8, dtype=torch.bool)
    return [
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
        ),
        ("kv_write", cache[0][:, :, 1:4], torch.ones(2, 2, 3, 64), "q8_0"),
        ("kv_write_slots", cache[1], torch.ones(2, 2, 8), torch.tensor([0, 9]), "f16"),
        ("kv_read", cache[0], "q8_0", torch.float32),
        ("hadamard", x, 32),
    ]


def variations(value):
    """Arguments of the same kind as `value`: most are wrong, and some are not."""
    if isinstance(value, torch.Tensor):
        yield from (value.to(t) for t in (torch.int8, torch.bfloat16, torch.int32, torch.bool))
        yield from (value[None], value[0], value.new_ones(()), value[:1].expand(value.shape))
        yield value.transpose(0, -1).contiguous().transpose(0, -1)
        for dim in range(value.dim()):
            yield value.narrow(dim, 0, max(value.shape[dim] - 1, 0))
            yield torch.cat([value] * 10, dim)
    elif isinstance(value, torch.dtype):
        yield from (torch.float64, torch.uint8, torch.bfloat16)
    elif isinstance(value, float):
        yield from (math.nan, math.inf, -1.0, 0.0, 1e-31, 1e31, 1e39)
    elif isinstance(value, int):
        yield from (-1, 0, 3, value + 1, value + 32, value + 2**32)
    else:
        yield from ("", "fp6", "Q4_0", "q4_k", "iq4_nl", "bf16", "gelu", "upper_left")


@pytest.mark.parametrize("call", sound_calls(), ids=lambda call: call[0])
def test_the_checks_agree_with_the_cpu(call):
    name, *sound = call
    accepts, refused = getattr(arguments, name), 0
    assert accepts(*sound)
    for position, value in enumerate(sound):
        for other in variations(value):
            changed = [*sound[:position], other, *sound[position + 1 :]]
            try:
                getattr(ops, name)(*changed)
            except RuntimeError as error:
                if ABOUT_CONTENTS.match(str(error)):
                    continue
                assert error_of(KERNELS[name], *changed) == f"RuntimeError: {error}"
                refused += 1
            else:
                assert accepts(*changed), (position, other)
    assert refused > 10


def test_a_tensor_on_another_device_is_named():
    packed, scales, *description = weight("q4_0", 4, 32)
    x, cache = torch.ones(1, 32, device="meta"), torch.ones(1, 32)
    error = error_of(KERNELS["linear"], x, packed, scales, None, *description)
    assert error == "RuntimeError: x must be on the weight's device, cpu; got meta"
    error = error_of(KERNELS["kv_write"], cache, x, "f32")
    assert error == "RuntimeError: rows must be on the device of cache, cpu; got meta"
