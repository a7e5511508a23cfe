"""The ops that write, read and rotate rows of keys and values, on each instruction set."""

import math

import pytest
import torch
from attention_op_support import (
    ops,
    random_rows,
    stored_rows,
)
from support import assert_same, before_guard_page, every_dtype, every_kv_format, threads

from torchqkern import reference
from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES

pytestmark = pytest.mark.usefixtures("isa")


def head_sizes(format):
    return [32, 96, 576] + ([1, 7, 80] if format in KV_DTYPES else [])


def round_trip(rows, format):
    cache = stored_rows(torch.zeros_like(rows), format)
    ops.kv_write(cache, rows, format)
    return ops.kv_read(cache, format, torch.float32)


@every_kv_format
@every_dtype
def test_write_fills_a_view_as_quantize_would(format, dtype):
    for dim in head_sizes(format):
        rows = before_guard_page(torch.randn(2, 5, 3, dim).to(dtype)).transpose(1, 2)
        cache = before_guard_page(random_rows(format, 2, 3, 9, dim))
        expected = cache.clone()
        expected[:, :, 4:] = stored_rows(rows, format)
        ops.kv_write(cache[:, :, 4:], rows, format)
        assert_same(cache, expected)


@pytest.mark.parametrize("shape", [(64,), (0, 64), (3, 0, 64), (2, 3, 2, 70, 64)], ids=str)
def test_write_takes_any_leading_shape(shape):
    rows = torch.randn(*shape, 2)[..., 0]
    cache = torch.empty(*shape[:-1], 36, dtype=torch.uint8)
    with threads(3):
        ops.kv_write(cache, rows, "q4_0")
    assert_same(cache.view(-1, 36), stored_rows(rows.reshape(-1, 64), "q4_0"))


@every_kv_format
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_write_slots(format, index_dtype):
    pool, rows = before_guard_page(random_rows(format, 3, 2, 4, 64)), torch.randn(6, 2, 64)
    slots = [11, -1, 0, 5, -1, 4]
    expected = pool.clone()
    for slot, row in zip(slots, stored_rows(rows, format), strict=True):
        if slot >= 0:
            expected[slot // 4, :, slot % 4] = row
    ops.kv_write_slots(pool, rows, torch.tensor(slots, dtype=index_dtype), format)
    assert_same(pool, expected)


@pytest.mark.parametrize("bad", [0, 12, -2, 2**32])
def test_a_bad_slot_leaves_the_pool_intact(bad):
    pool = torch.zeros(3, 2, 4, 8)
    with pytest.raises(RuntimeError, match="slots must be"):
        ops.kv_write_slots(pool, torch.ones(2, 2, 8), torch.tensor([0, bad]), "f32")
    assert not pool.any()


@every_kv_format
@every_dtype
def test_read_is_exact(format, dtype):
    for dim in head_sizes(format):
        cache = before_guard_page(random_rows(format, 2, 7, 3, dim)).transpose(1, 2)
        assert_same(ops.kv_read(cache, format, dtype), reference.kv_read(cache, format).to(dtype))


@pytest.mark.parametrize("format", KV_BLOCK_BYTES)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e9, -3e38])
def test_a_block_that_does_not_fit_reads_as_nan(format, bad):
    rows = torch.randn(40, 96)
    expected = round_trip(rows, format)
    rows[17, 40] = bad
    expected[17, 32:64] = math.nan
    assert_same(round_trip(rows, format), expected)


@pytest.mark.parametrize("format", ["f16", "bf16"])
def test_a_number_that_overflows_reads_as_nan(format):
    dtype = KV_DTYPES[format]
    largest = torch.tensor(torch.finfo(dtype).max)
    bits = largest.view(torch.int32) + torch.arange(0, 1 << 16, 1 << 8, dtype=torch.int32)
    near = torch.cat([bits, bits - 1]).view(torch.float32).view(2, -1)
    cast = near.to(dtype).float()
    assert cast.isinf().any() and cast.isfinite().any()
    assert_same(round_trip(-near, format), -cast.where(cast.isfinite(), math.nan))
    special = torch.tensor([math.inf, -math.inf, math.nan, 1])
    assert_same(round_trip(special, format), special)


@every_kv_format
def test_every_size_comes_back_near_or_as_nan(format):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-44, 38, 500)])[:, None]
    rows = (torch.rand(len(sizes), 32) * 2 - 1) * sizes
    back = round_trip(rows, format)
    assert back[sizes[:, 0] <= 65504].isfinite().all()
    assert (back.isnan() | ((back - rows).abs() <= 0.25 * sizes + 4e-6)).all()


@every_dtype
@pytest.mark.parametrize("dim", [1, 6, 80, 96, 512, 576])
def test_hadamard(dtype, dim):
    x = before_guard_page(torch.randn(3, 5, dim).to(dtype)).transpose(0, 1)
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while dim % len(matrix) == 0:
        block = len(matrix)
        expected = (x.double().unflatten(-1, (-1, block)) @ matrix).flatten(-2)
        torch.testing.assert_close(ops.hadamard(x, block), expected.to(dtype))
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
