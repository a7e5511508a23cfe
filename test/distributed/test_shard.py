"""tq.distributed.shard, which needs no process group."""

import pytest
import torch
from expecttest import assert_expected_inline
from support import FPX, assert_same, error_of, every_format, quant_linear, random_weight

import torchqkern as tq
from torchqkern.distributed import ColumnParallelLinear, shard


def assert_shards_are_the_slices(weight, dim, parts):
    values = weight.dequantize()
    slices = values.tensor_split(parts, dim) if isinstance(parts, int) else values.split(parts, dim)
    for rank, expected in enumerate(slices):
        part = shard(weight, dim, rank, parts)
        assert (part.format, part.dtype) == (weight.format, weight.dtype)
        assert_same(part.dequantize(), expected)


@every_format
@pytest.mark.parametrize(
    ("dim", "parts"), [(0, 2), (-3, [1, 2]), (1, 3), (-2, [1, 16, 20]), (2, 3), (-1, [256, 512])]
)
def test_a_shard_has_the_values_of_its_slice(format, dim, parts, device):
    weight, _ = random_weight(format, 3, 37, 768, device=device, dtype=torch.bfloat16)
    assert_shards_are_the_slices(weight, dim, parts)


@pytest.mark.parametrize("format", FPX)
def test_fpx_is_cut_at_any_column_and_padded_with_zeros(format):
    weight, _ = random_weight(format, 5, 45)
    sizes = [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert_shards_are_the_slices(weight, -1, sizes)
    for rank, size in enumerate(sizes):
        used = size * int(format[2]) % 8 or 8
        assert (shard(weight, -1, rank, sizes)._canonical()[:, -1].int() < 2**used).all()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_shard_keeps_none_of_the_whole_alive(dim):
    weight, _ = random_weight("q4_k", 2, 32, 512)
    part = shard(weight, dim, 1, 2)
    assert part._packed.untyped_storage().nbytes() == weight.nbytes // 2


def test_a_meta_weight_gives_a_meta_shard():
    part = shard(tq.quantize(torch.empty(8, 50, device="meta"), "fp6"), 1, 1, 2)
    assert part.is_meta and part.shape == (8, 25)


def test_errors():
    weight, narrow = random_weight("q4_k", 4, 768)[0], random_weight("q4_k", 4, 256)[0]
    calls = [
        (weight, 1, 0, 2),
        (weight, 1, 0, [700, 68]),
        (narrow, 1, 0, 2),
        (weight, 0, 0, 5),
        (weight, 0, 0, [4, 0]),
        (weight, 0, 0, 2.0),
        (weight, 0, 2, 2),
        (weight, 2, 0, 2),
        (weight.dequantize(), 0, 0, 2),
    ]
    errors = [error_of(shard, *call) for call in calls]
    errors.append(error_of(ColumnParallelLinear, quant_linear("q4_0")))
    assert_expected_inline("\n".join(errors), """\
ValueError: shards of [384, 384] columns would cut a block: q4_k keeps 256 columns in each; parts=[512, 256] fits
ValueError: shards of [700, 68] columns would cut a block: q4_k keeps 256 columns in each; parts=[512, 256] fits
ValueError: shards of [128, 128] columns would cut a block: q4_k keeps 256 columns in each; shard its rows instead
ValueError: a dimension of 4 has from 1 to 4 shards, got 5
ValueError: parts must be positive and add up to 4, got [4, 0]
TypeError: parts must be a count or a list of sizes, got 2.0
ValueError: rank must be from 0 to 1, got 2
ValueError: dim must be from -2 to 1, got 2
TypeError: weight must be a QuantTensor, got Tensor; make one with torchqkern.quantize
RuntimeError: sharding needs a process group: start the program with torchrun, and call torch.distributed.init_process_group() first""")
