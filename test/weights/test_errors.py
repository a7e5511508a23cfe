"""Bad input gets an error that says what came and what is accepted."""

import pytest
import torch
import torch.nn.functional as F
from support import error_of, quant_linear

import torchqkern as tq
from torchqkern._formats import GGML

expect = pytest.importorskip("expecttest").assert_expected_inline
ops = torch.ops.torchqkern
ones = torch.ones


def test_quantize():
    expect(
        error_of(tq.quantize, ones(4, 576), "q4_k"),
        """ValueError: q4_k needs in_features to be a multiple of 256, got 576; q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, mxfp4 and the FPx formats, such as fp6, fit""",
    )
    expect(
        error_of(tq.quantize, ones(4, 100), "q8_0"),
        """ValueError: q8_0 needs in_features to be a multiple of 32, got 100; only the FPx formats, such as fp6, fit""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32), "int4").replace(", ".join(GGML), "<GGML>"),
        """ValueError: format must be one of <GGML>, fp6, fp5, fp4, or fp{1+e+m}_e{e}m{m} with 3 to 7 bits and e from 1 to 4; got 'int4'""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32), 4),
        """TypeError: format must be a string such as 'q4_k', got int""",
    )
    expect(
        error_of(tq.quantize, ones(32), "q4_0"),
        """ValueError: weight must have shape (..., out_features, in_features), got (32,)""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32).double(), "q4_0"),
        """TypeError: weight must be float32, bfloat16 or float16, got torch.float64""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32).numpy(), "q4_0"),
        """TypeError: weight must be a torch.Tensor, got ndarray""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32).to_sparse(), "q4_0"),
        """TypeError: weight must be a dense tensor, got torch.sparse_coo""",
    )
    expect(
        error_of(tq.quantize, ones(4, 32) * torch.nan, "fp6"),
        """RuntimeError: weight must be finite, got NaN at index (0, 0)""",
    )
    expect(
        error_of(tq.quantize, quant_linear("q4_0").weight, "q8_0"),
        """TypeError: weight is already quantized, as q4_0; call dequantize() first""",
    )


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp7_e5m1", "fp6_e3m3", "fp3_e0m2", "q4", ""])
def test_names_outside_the_table(name):
    with pytest.raises(ValueError, match="format must be one of"):
        tq.quantize(ones(4, 32), name)


def test_ggml_bytes():
    from_ggml = tq.QuantTensor.from_ggml
    expect(
        error_of(from_ggml, ones(4, 35).byte(), "q8_0"),
        """ValueError: blocks must have shape (..., out_features, a multiple of 34 bytes) for q8_0, got (4, 35)""",
    )
    expect(
        error_of(from_ggml, ones(4, 34), "q8_0"),
        """TypeError: blocks must be uint8, got torch.float32""",
    )
    expect(
        error_of(from_ggml, ones(4, 34).byte(), "fp6").replace(", ".join(GGML), "<GGML>"),
        """ValueError: format must be one of GGML's, <GGML>; got 'fp6'""",
    )
    expect(
        error_of(from_ggml, ones(4, 34).byte(), "q8_0", torch.int8),
        """TypeError: dtype must be float32, bfloat16 or float16, got torch.int8""",
    )
    expect(
        error_of(quant_linear("fp6").weight.to_ggml),
        """ValueError: to_ggml needs a GGML format, and this tensor is fp6_e3m2""",
    )


def test_tensor_operations():
    weight = quant_linear("q4_0").weight
    expect(
        error_of(weight.view, torch.int32),
        """NotImplementedError: QuantTensor does not support aten.view.dtype, since it holds no floats to reinterpret: call dequantize() for a plain tensor""",
    )
    expect(
        error_of(weight.zero_),
        """NotImplementedError: QuantTensor does not support aten.zero_.default: call dequantize() for a plain tensor; to change a weight, change that tensor and copy_() it back""",
    )
    expect(
        error_of(weight.copy_, ones(64)),
        """ValueError: a QuantTensor of shape (40, 64) can be overwritten only by a tensor of that shape, got (64,)""",
    )
    expect(
        error_of(setattr, weight, "data", [1.0]),
        """TypeError: the data of a QuantTensor must be a torch.Tensor, got list""",
    )
    expect(
        error_of(weight.to, torch.int8),
        """TypeError: the dtype of a QuantTensor must be float32, bfloat16 or float16, got torch.int8""",
    )
    expect(
        error_of(tq.linear, ones(3, 40), weight.t()),
        """NotImplementedError: QuantTensor does not support this use of a view that is not made of whole rows: call dequantize() for a plain tensor""",
    )
    expect(
        error_of(F.embedding, torch.tensor([40]), weight),
        """IndexError: ids must be from 0 to 39, got 40""",
    )
    expect(
        error_of(F.embedding, torch.tensor([-1]), weight),
        """IndexError: ids must be from 0 to 39, got -1""",
    )
    expect(
        error_of(F.embedding, ones(1), weight),
        """RuntimeError: ids must be int32 or int64, got Float""",
    )
    expect(
        error_of(F.embedding, torch.tensor([1]), weight, max_norm=1),
        """NotImplementedError: QuantTensor does not support max_norm, which rewrites the weight: call dequantize() for a plain tensor""",
    )


def test_linear():
    weight, x = quant_linear("q4_0").weight, ones(3, 64)
    expect(
        error_of(tq.linear, x, ones(40, 64)),
        """TypeError: weight must be a QuantTensor, got Tensor; make one with torchqkern.quantize""",
    )
    expect(
        error_of(tq.linear, ones(3, 32), weight),
        """RuntimeError: x must have shape (..., 64) to match the weight's in_features, got (3, 32)""",
    )
    expect(
        error_of(tq.linear, x.double(), weight),
        """RuntimeError: x must be float32, bfloat16 or float16, got Double""",
    )
    expect(
        error_of(tq.linear, x.to("meta"), weight),
        """RuntimeError: x must be on the weight's device, cpu; got meta""",
    )
    expect(
        error_of(tq.linear, x, weight.to("meta")),
        """RuntimeError: x must be on the weight's device, meta; got cpu""",
    )
    expect(
        error_of(tq.linear, x, weight, ones(39)),
        """RuntimeError: bias must have shape (40,), got (39,)""",
    )
    expect(
        error_of(tq.linear, x, weight, ones(40).half()),
        """RuntimeError: bias must have x's dtype, Float; got Half""",
    )
    expect(
        error_of(tq.linear, x, weight, activations="int4"),
        """RuntimeError: activations must be 'int8', 'float' or None, got 'int4'""",
    )
    expect(
        error_of(tq.linear, x, tq.quantize(ones(2, 40, 64), "q4_0")),
        """RuntimeError: linear needs one weight matrix, got a packed stack of shape (2, 3, 576)""",
    )


def test_modules():
    layer = quant_linear("q4_0")
    expect(
        error_of(tq.nn.QuantLinear, 64, 40),
        """TypeError: the weight of a QuantLinear must be a QuantTensor, got int; make one with torchqkern.quantize""",
    )
    expect(
        error_of(tq.nn.QuantLinear, layer.weight, ones(3)),
        """ValueError: bias must have shape (40,), got (3,)""",
    )
    expect(
        error_of(tq.nn.QuantLinear, layer.weight, activations="fp8"),
        """ValueError: activations must be 'int8', 'float' or None, got 'fp8'""",
    )
    expect(
        error_of(tq.nn.QuantLinear.from_linear, torch.nn.ReLU(), "q4_0"),
        """TypeError: linear must be an nn.Linear, got ReLU""",
    )
    expect(
        error_of(setattr, layer, "weight", torch.nn.Parameter(ones(40, 64))),
        """TypeError: the weight of a QuantLinear must be a QuantTensor, got Parameter; make one with torchqkern.quantize""",
    )
    expect(
        error_of(tq.quantize_, layer.state_dict(), "q4_0"),
        """TypeError: model must be an nn.Module, got OrderedDict""",
    )
    expect(
        error_of(tq.quantize_, layer, "q4_0", filter=["lm_head"]),
        """TypeError: filter must be a function (module, name) -> bool or None, got list""",
    )
    expect(
        error_of(tq.quantize_, torch.nn.Sequential(torch.nn.Linear(32, 4)).double(), "fp6"),
        """TypeError: cannot quantize 0, so the model is unchanged: weight must be float32, bfloat16 or float16, got torch.float64""",
    )


def test_mismatched_tensors_passed_straight_to_the_ops():
    data, scales = ops.quantize(ones(40, 64), "fp6_e3m2")
    packed, x = ops.pack(data, "fp6_e3m2", 64), ones(3, 64)
    expect(
        error_of(ops.pack, data, "fp6_e3m2", 96),
        """RuntimeError: data must have 72 bytes a row for 96 weights in fp6_e3m2, got 48""",
    )
    expect(
        error_of(ops.linear, x, data, scales, None, "fp6_e3m2", 40, 64),
        """RuntimeError: packed must come from torchqkern.pack on this device: for these features in fp6_e3m2 its shape ends in (3, 768), got (40, 48)""",
    )
    expect(
        error_of(ops.linear, x, packed.char(), scales, None, "fp6_e3m2", 40, 64),
        """RuntimeError: packed must be uint8, got Char""",
    )
    expect(
        error_of(ops.linear, x, packed, scales.half(), None, "fp6_e3m2", 40, 64),
        """RuntimeError: scales must be float32, got Half""",
    )
    expect(
        error_of(ops.linear, x, packed, scales[:8], None, "fp6_e3m2", 40, 64),
        """RuntimeError: scales must have shape (40,) for fp6_e3m2, got (8,)""",
    )
    expect(
        error_of(ops.unpack, packed, "fp6_e3m2", -1, 64),
        """RuntimeError: out_features must be from 0 to 1073741824, got -1""",
    )


def test_experts():
    gate_up, down = tq.quantize(ones(4, 128, 32), "fp6"), tq.quantize(ones(4, 32, 64), "fp6")
    x, ids, router = ones(3, 32), ones(3, 2).long(), ones(3, 2)
    expect(
        error_of(tq.moe_matmul, x, gate_up[0], ids),
        """ValueError: weight must have shape (experts, out_features, in_features), got (128, 32)""",
    )
    expect(
        error_of(tq.moe_matmul, x, gate_up, ids + 3),
        """RuntimeError: expert_ids must be from 0 to 3, or -1 for no expert; got 4 at index (0, 0)""",
    )
    expect(
        error_of(tq.moe_matmul, x, gate_up, ids[:2]),
        """RuntimeError: expert_ids must have shape (tokens, top_k) with x's 3 tokens, got (2, 2)""",
    )
    expect(
        error_of(tq.moe_matmul, x, gate_up, ids.float()),
        """RuntimeError: expert_ids must be int32 or int64, got Float""",
    )
    expect(
        error_of(tq.moe_ffn, x, gate_up, down.dequantize(), ids, router),
        """TypeError: down must be a QuantTensor, got Tensor; make one with torchqkern.quantize""",
    )
    expect(
        error_of(tq.moe_ffn, x, (gate_up, gate_up), down, ids, router),
        """ValueError: gate must have shape (4, 64, 32) to match down, of shape (4, 32, 64); got (4, 128, 32)""",
    )
    expect(
        error_of(tq.moe_ffn, x, (gate_up,), down, ids, router),
        """ValueError: gate_up must be a QuantTensor or a (gate, up) pair, got 1 items""",
    )
    expect(
        error_of(tq.moe_ffn, x[:, :31], gate_up, down, ids, router),
        """ValueError: x must have shape (tokens, 32), got (3, 31)""",
    )
    expect(
        error_of(tq.moe_ffn, x, gate_up, down, ids, router[:, :1]),
        """RuntimeError: router_weights must have shape (tokens, top_k) = (3, 2), got (3, 1)""",
    )
    expect(
        error_of(tq.moe_ffn, x, gate_up, down, ids, router, activation="tanh"),
        """ValueError: activation must be one of silu, gelu, gelu_tanh, relu, clamped_swiglu; got 'tanh'""",
    )
    expect(
        error_of(tq.moe_ffn, x, gate_up, down, ids, router, limit=7),
        """ValueError: alpha and limit belong to clamped_swiglu, not to silu""",
    )
    expect(
        error_of(tq.nn.QuantExperts, gate_up, down, down_bias=ones(32)),
        """ValueError: down_bias must have shape (4, 32), got (32,)""",
    )
