"""QuantTensor as a tensor: what it reports, and how it is cast, indexed and written to."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    both_kinds,
    every_dtype,
    every_format,
    needs_cuda,
    random_weight,
    sample_weight,
)

import torchqkern as tq
from torchqkern._formats import lookup


@every_format
def test_it_reports_the_float_weight_and_the_bytes_held(format, device):
    weight = sample_weight(torch.randn(2, 32, 512, dtype=torch.bfloat16, device=device), format)
    spec = lookup(format)
    assert isinstance(weight, torch.Tensor)
    assert (weight.format, weight.shape) == (format, (2, 32, 512))
    assert (weight.dtype, weight.device, weight.requires_grad) == (torch.bfloat16, device, False)
    padding = spec.cuda_tile_padding / 2 if device.type == "cuda" else 0  # 64 rows, 32 tiles
    row_bytes = 512 * spec.block_bits / spec.block / 8 + 4 * spec.has_row_scales + padding
    assert weight.nbytes == 64 * row_bytes
    assert type(weight.dequantize()) is torch.Tensor
    assert weight.dequantize().dtype == torch.bfloat16


def test_row_scales_multiply_the_rows_of_nvfp4():
    blocks = torch.randint(256, (2, 5, 72), dtype=torch.uint8)
    bare, scales = tq.QuantTensor.from_ggml(blocks, "nvfp4"), torch.tensor([[0.3], [1e-4]])
    scaled = tq.QuantTensor.from_ggml(blocks, "nvfp4", row_scales=scales)
    assert torch.equal(scaled.dequantize(), bare.dequantize() * scales[..., None])
    assert torch.equal(scaled.to_ggml(), blocks)
    assert torch.equal(scaled.row_scales, scales.expand(2, 5))
    assert tq.QuantTensor.from_ggml(blocks, "q4_0").row_scales is None
    with pytest.raises(ValueError, match=r"must broadcast to \(2, 5\), got shape \(2,\)"):
        tq.QuantTensor.from_ggml(blocks, "nvfp4", row_scales=scales[:, 0])
    with pytest.raises(ValueError, match="q4_0 keeps all its scales in its blocks"):
        tq.QuantTensor.from_ggml(blocks, "q4_0", row_scales=scales)


@pytest.mark.parametrize(
    ("name", "canonical"),
    [("Q4_K", "q4_k"), ("FP6", "fp6_e3m2"), ("fp5", "fp5_e2m2"), ("fp4", "fp4_e2m1")],
)
def test_names_have_aliases_and_no_case(name, canonical):
    assert tq.quantize(torch.ones(1, 256), name).format == canonical


def test_repr():
    text = "QuantTensor(format='q8_0', shape=(3, 32), dtype=torch.float32, device='cpu')"
    weight = tq.quantize(torch.ones(3, 32, requires_grad=True), "q8_0")
    assert repr(weight) == str(weight) == f"{weight}" == text


def test_from_ggml_copies_its_blocks():
    blocks = tq.quantize(torch.randn(16, 32), "q8_0").to_ggml()
    weight = tq.QuantTensor.from_ggml(blocks, "Q8_0", dtype=torch.float16)
    expected = blocks.clone()
    blocks.zero_()
    weight.to_ggml().zero_()
    assert weight.dtype == torch.float16
    assert_same(weight.to_ggml(), expected)


@both_kinds
@every_dtype
def test_a_cast_leaves_the_values_alone(format, dtype, device):
    weight, values = random_weight(format, 5, 64, device=device, dtype=torch.bfloat16)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            cast = weight.to(dtype)
        assert (type(cast), cast.dtype, cast.nbytes) == (tq.QuantTensor, dtype, weight.nbytes)
        assert_same(cast.dequantize(torch.float64), values)


@both_kinds
def test_copies_are_independent_and_aliases_are_not(format, device):
    weight, old = random_weight(format, 5, 64, device=device)
    other, new = random_weight(format, 5, 64, device=device)
    copies, aliases = [weight.clone(), weight.half()], [weight.detach(), weight.data]
    assert weight.copy_(other) is weight
    for tensors, values in [(copies, old), ([weight, *aliases], new)]:
        for tensor in tensors:
            assert_same(tensor.dequantize(torch.float32).double(), values)


@both_kinds
def test_copying_from_and_to_floats(format, device):
    weight, _ = random_weight(format, 5, 64, device=device)
    floats = torch.randn(5, 64)
    weight.data.copy_(floats)
    expected = tq.quantize(floats, format).dequantize()
    assert_same(weight.dequantize().cpu(), expected)
    assert_same(floats.copy_(weight), expected)


def test_assigning_data_replaces_the_weight():
    weight, _ = random_weight("q4_0", 5, 64)
    other, values = random_weight("fp5_e2m2", 7, 33, dtype=torch.float16)
    weight.data = other
    assert (weight.format, weight.shape, weight.dtype) == ("fp5_e2m2", (7, 33), torch.float16)
    assert_same(weight.dequantize(torch.float32).double(), values)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_tensor_refuses_it_as_data(mode):
    plain = torch.nn.Parameter(torch.ones(5, 64))
    with mode(), pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = random_weight("q4_0", 5, 64)[0]
    assert plain.sum() == 5 * 64


WRITES = {
    "clamp_": lambda w: w.clamp_(0),
    "t().zero_": lambda w: w.t().zero_(),
    "view.data =": lambda w: setattr(w[1:3], "data", torch.ones(2, 64)),
    "detach().zero_": lambda w: w.detach().zero_(),
    "row.fill_": lambda w: w[0].fill_(1),
    "mask = 1": lambda w: w.__setitem__(torch.ones(w.shape, dtype=torch.bool), 1),
    "out=": lambda w: torch.add(torch.ones(w.shape), 1, out=w),
    "init": torch.nn.init.kaiming_uniform_,
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "set_": lambda w: w.set_(torch.ones(w.shape)),
    "resize_": lambda w: w.resize_(1, 64),
    "t_": lambda w: w.t_(),
    "apply_": lambda w: w.apply_(abs),
    "numpy": lambda w: w.numpy().fill(1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_writes_raise_and_change_nothing(write, mode):
    weight, values = random_weight("q4_0", 5, 64)
    with mode(), pytest.raises((TypeError, ValueError, RuntimeError)):
        WRITES[write](weight)
    assert weight.shape == (5, 64)
    assert_same(weight.dequantize().double(), values)


def test_it_stays_frozen():
    weight, _ = random_weight("q4_0", 5, 64)
    for unfreeze in (weight.requires_grad_, lambda: setattr(weight, "requires_grad", True)):
        with pytest.warns(UserWarning, match="frozen"):
            unfreeze()
        assert not weight.requires_grad


@both_kinds
def test_a_stack_is_indexed_by_views(format, device):
    stack, values = random_weight(format, 4, 5, 64, device=device)
    assert_same(stack[1:3].dequantize().double(), values[1:3])
    assert_same(stack[-1].dequantize().double(), values[-1])
    stack[0] = stack[2]
    assert_same(stack.dequantize().double(), values[[2, 1, 2, 3]])


@both_kinds
@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_embedding_gives_the_rows(format, ids_dtype, device):
    weight, values = random_weight(format, 37, 64, device=device, dtype=torch.bfloat16)
    for ids in (torch.randperm(37).repeat(2, 1).T, torch.tensor(36), torch.ones(0, 3)):
        ids = ids.to(device, ids_dtype)
        assert_same(F.embedding(ids, weight, padding_idx=0), values[ids].bfloat16())


def test_shared_memory():
    weight, values = random_weight("fp6_e3m2", 5, 64)
    assert not weight.is_shared()
    assert weight.share_memory_().is_shared()
    assert_same(weight.dequantize().double(), values)


@needs_cuda
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_trip_to_cuda_and_back_is_lossless(mode):
    weight, values = random_weight("fp5_e2m2", 2, 19, 77)
    with mode():
        there = weight.cuda()
        back = there.to("cpu", torch.float16, non_blocking=True)
    assert there.is_cuda and back.is_cpu and back.dtype == torch.float16
    assert_same(there.dequantize().double().cpu(), values)
    assert_same(back._canonical(), weight._canonical())


@needs_cuda
@both_kinds
def test_a_cuda_weight_quantizes_as_a_cpu_one(format):
    floats = torch.randn(19, 96)
    weight = tq.quantize(floats.cuda(), format)
    assert weight.is_cuda
    assert_same(weight.dequantize().cpu(), tq.quantize(floats, format).dequantize())
