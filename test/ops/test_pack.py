"""pack, unpack, dequantize and embedding on every back end, which are all exact."""

import pytest
import torch
import torch.nn.functional as F
from backends import only, swept_formats, with_bad_indices
from support import (
    DTYPES,
    assert_same,
    both_kinds,
    every_format,
    ragged_width,
    random_canonical,
    random_weight,
)

import torchqkern as tq
from torchqkern import reference
from torchqkern._backends.layout import packed_shape
from torchqkern._formats import lookup
from torchqkern._formats.samples import with_usual_bytes

ops = torch.ops.torchqkern


def assert_packs(backend, format, *shape):
    *stack, n, k = shape
    data, scales = random_canonical(format, *shape)
    packed = ops.pack(data, format, k)
    assert packed.shape == (*stack, *packed_shape(lookup(format), n, k, torch.device(backend.kind)))
    assert_same(ops.unpack(packed, format, n, k), data)
    for dtype in DTYPES:
        values = ops.dequantize(packed, scales, format, n, k, dtype)
        assert_same(values, reference.dequantize(data, scales, format, k, dtype))


@every_format
def test_pack_is_lossless_and_dequantize_is_exact(format, backend):
    k = ragged_width(format, backend.pick(1093, 323))
    assert_packs(backend, format, 2, 21, k)
    if not lookup(format).is_fpx:  # even scales that are no numbers
        data = random_canonical(format, 19, k)[0].random_()
        kept = with_usual_bytes(data, format) if backend.kind == "cuda" else data
        assert_same(ops.unpack(ops.pack(data, format, k), format, 19, k), kept)


@swept_formats
def test_a_stack_of_any_shape(format, backend):
    for *rows, k in [(1, 1), (16, 64), (2, 1, 3, 2, 5, 131), (33, 70), (2, 0, 8), (2, 3, 0)]:
        assert_packs(backend, format, *rows, ragged_width(format, k))


def test_strided_data_packs_as_contiguous_data_does(backend):
    data, _ = random_canonical("q8_0", 9, 64)
    assert_same(ops.pack(data.T.contiguous().T, "q8_0", 64), ops.pack(data, "q8_0", 64))


@only(lambda backend: backend.kind != "cuda")  # which refuses it
def test_a_packed_weight_at_an_odd_address(backend):
    data, scales = random_canonical("q4_1", 2, 5, 32)
    packed = ops.pack(data, "q4_1", 32)
    shifted = F.pad(packed.flatten(), (1, 0))[1:].view(packed.shape)
    values = ops.dequantize(shifted, scales, "q4_1", 5, 32, torch.float32)
    assert_same(values, reference.dequantize(data, scales, "q4_1", 32))


def test_every_exponent_of_mxfp4(backend):
    exponents = torch.arange(2 if backend.flushes_subnormals else 0, 256)
    data, scales = random_canonical("mxfp4", len(exponents), 32)
    data[:, 0] = exponents
    expected = reference.dequantize(data, scales, "mxfp4", 32)
    assert_same(tq.QuantTensor.from_ggml(data, "mxfp4").dequantize(), expected)


def test_every_scale_of_nvfp4(backend):
    data, scales = random_canonical("nvfp4", 64, 64)
    data[:, :4] = torch.arange(256).view(64, 4)
    weight = tq.QuantTensor.from_ggml(data, "nvfp4", row_scales=scales)
    assert_same(weight.dequantize(), reference.dequantize(data, scales, "nvfp4", 64))


@every_format
def test_embedding_gives_the_dequantized_rows(format, backend):
    k = ragged_width(format, 227)
    data, scales = random_canonical(format, 2, 33, k)
    weight = ops.pack(data, format, k)[1], scales[1], format, 33, k
    for dtype, index_dtype in zip(DTYPES, [torch.int32, torch.int64] * 2, strict=False):
        ids = torch.tensor([[32, 0, 2], [17, 17, 16]], dtype=index_dtype).T
        expected = reference.dequantize(data[1], scales[1], format, k, dtype)[ids]
        assert_same(ops.embedding(ids, *weight, dtype), expected)


@with_bad_indices
@both_kinds
@pytest.mark.parametrize("id", [5, -1, 2**32])
def test_an_id_outside_the_weight(format, id, backend):
    weight, _ = random_weight(format, 5, 32)
    with backend.refusing(f"ids.*{id}", "ids must name rows"):
        F.embedding(torch.tensor([4, id]), weight)
