"""torch.ops.torchqkern.paged_attention gives the bits of `attention` on each sequence alone."""

import itertools
import math

import pytest
import torch
from attention_op_support import attention, ops, random_rows
from support import assert_same, before_guard_page, every_kv_format

pytestmark = pytest.mark.usefixtures("isa")

# (queries, keys)
SEQUENCES = [(1, 1), (1, 700), (0, 9), (40, 40), (3, 130), (0, 0), (21, 1100), (1, 32)]


def check(format, block_size, window=0, index_dtype=torch.int32, dtype=torch.float32, arrange=None):
    counts = [math.ceil(keys / block_size) for _, keys in SEQUENCES]
    pools = [random_rows(format, sum(counts), 2, block_size, dim) for dim in (64, 32)]
    owned = torch.randperm(sum(counts)).split(counts)
    starts = [0, *itertools.accumulate(queries for queries, _ in SEQUENCES)]
    query, sinks = torch.randn(starts[-1], 4, 64).to(dtype), torch.randn(4)
    options = {"scale": 0.2, "softcap": 3.0, "window": window}

    table, expected = torch.full((len(SEQUENCES), max(counts)), -1), []
    for n, ((queries, keys), blocks) in enumerate(zip(SEQUENCES, owned, strict=True)):
        first = max(keys - queries - window + 1, 0) // block_size if window else 0
        if queries:
            table[n, first : len(blocks)] = blocks[first:]
        own = query[starts[n] : starts[n + 1]].transpose(0, 1)[None]
        cache = [pool[blocks].transpose(0, 1).flatten(1, 2)[None, :, :keys] for pool in pools]
        results = attention(
            own, *cache, (format,) * 2, None, sinks, causal="lower_right", **options
        )
        expected.append([result[0].transpose(0, 1) for result in results])

    indices = [table, torch.tensor(starts), torch.tensor([keys for _, keys in SEQUENCES])]
    tensors = [query, *pools, *(t.to(index_dtype) for t in indices)]
    tensors = [(arrange or before_guard_page)(t) for t in tensors]
    actual = ops.paged_attention(*tensors[:3], format, format, *tensors[3:], sinks, **options)
    assert_same(actual, [torch.cat(parts) for parts in zip(*expected, strict=True)])


@every_kv_format
def test_formats(format):
    check(format, 16)


@pytest.mark.parametrize("block_size", [1, 7, 32, 256])
@pytest.mark.parametrize("window", [0, 1, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unseen_blocks_need_not_exist(block_size, window, dtype):
    check("q8_0", block_size, window, dtype=dtype)


def test_strided_tensors_and_wide_indices():
    check("bf16", 16, index_dtype=torch.int64, arrange=lambda t: t.repeat_interleave(2, 0)[::2])
    check("q4_0", 16, arrange=lambda t: t.transpose(0, -1).contiguous().transpose(0, -1))


def test_no_sequences():
    pool, none = torch.empty(0, 2, 16, 8), torch.empty(0, dtype=torch.int32)
    indices = none.view(0, 0), none.new_zeros(1), none
    output, logsumexp = ops.paged_attention(
        torch.empty(0, 4, 8), pool, pool, "f32", "f32", *indices, None, 1.0, 0.0, 0
    )
    assert (output.shape, logsumexp.shape) == ((0, 4, 8), (0, 4))
