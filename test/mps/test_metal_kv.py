"""The ops that write, read and rotate rows of keys and values, on Metal."""

import math

import pytest
import torch
from attention_op_support import random_rows, stored_rows
from metal_support import ops
from support import DTYPES, assert_near, assert_same, every_kv_format

from torchqkern import reference
from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES

pytestmark = pytest.mark.usefixtures("metal")


def round_trip(rows, format):
    cache = stored_rows(torch.zeros_like(rows), format)
    ops.kv_write(cache, rows, format)
    return ops.kv_read(cache, format, torch.float32)


@every_kv_format
def test_write_fills_a_view_with_the_bytes_of_the_cpu(format):
    for dtype, dim in zip(DTYPES, (7 if format in KV_DTYPES else 32, 96, 576), strict=True):
        rows = torch.randn(2, 3, 2, dim) * 10 ** (2 * torch.randn(2, 3, 2, 1)).clamp(max=3)
        rows, cache = rows.to(dtype).transpose(1, 2), random_rows(format, 2, 2, 5, dim)
        expected = cache.clone()
        expected[:, :, 1:4] = stored_rows(rows, format)
        ops.kv_write(cache[:, :, 1:4], rows, format)
        assert_same(cache, expected)


@pytest.mark.parametrize("shape", [(64,), (3, 0, 64), (2, 1, 3, 2, 2, 64)], ids=str)
def test_any_leading_shape(shape):
    rows = torch.randn(*shape, 2)[..., 0]
    cache = torch.empty(*shape[:-1], 37, dtype=torch.uint8)[..., 1:]  # at odd addresses
    ops.kv_write(cache, rows, "q4_0")
    assert_same(cache.reshape(-1, 36), stored_rows(rows.reshape(-1, 64), "q4_0"))
    assert_same(ops.kv_read(cache, "q4_0", torch.float32), reference.kv_read(cache, "q4_0"))


@pytest.mark.parametrize("format", ["bf16", "q5_0"])
@pytest.mark.parametrize("nowhere", [-1, -2, 12, 2**32])
def test_a_slot_outside_the_pool_is_skipped(format, nowhere):
    pool, rows = random_rows(format, 3, 2, 4, 64), torch.randn(4, 2, 64)
    expected, encoded = pool.clone(), stored_rows(rows, format)
    expected[[2, 0, 1], :, [3, 0, 1]] = encoded[[0, 2, 3]]
    slots = torch.tensor([11, nowhere, 0, 5])
    ops.kv_write_slots(pool, rows, slots.int() if nowhere == -1 else slots, format)
    assert_same(pool, expected)


@every_kv_format
def test_read_is_exact(format):
    cache = random_rows(format, 2, 5, 3, 96).transpose(1, 2)[:, :, 1:]
    for dtype in DTYPES:
        assert_same(ops.kv_read(cache, format, dtype), reference.kv_read(cache, format, dtype))


@pytest.mark.parametrize("format", KV_BLOCK_BYTES)
def test_a_block_that_does_not_fit_reads_as_nan(format):
    rows = torch.randn(4, 64)
    expected = round_trip(rows, format)
    rows[:, 40], expected[:, 32:] = torch.tensor([math.nan, math.inf, 1e9, -3e38]), math.nan
    assert_same(round_trip(rows, format), expected)


@pytest.mark.parametrize(("format", "limit"), [("f16", 65520.0), ("bf16", 2.0**128 - 2.0**119)])
def test_a_number_that_overflows_reads_as_nan(format, limit):
    below, largest = limit * (1 - 2**-23), torch.finfo(KV_DTYPES[format]).max
    rows = torch.tensor([below, -limit, -math.inf, math.nan])
    assert_same(round_trip(rows, format), torch.tensor([largest, math.nan, -math.inf, math.nan]))


@pytest.mark.parametrize(("dim", "block"), [(5, 1), (6, 2), (96, 32), (576, 64), (512, 512)])
def test_hadamard(dim, block):
    for dtype in DTYPES:
        x = torch.randn(3, 5, dim).to(dtype).transpose(0, 1)
        assert_near(ops.hadamard(x, block), reference.hadamard(x.double(), block))
