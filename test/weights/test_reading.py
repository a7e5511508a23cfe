"""What other libraries do with a weight: views, products, reads and writes, against plain torch."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, both_kinds, random_weight, relative_error

import torchqkern as tq

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VIEWS = {
    "panels": lambda w: w[16:32],
    "last panels": lambda w: w[16:],
    "rows": lambda w: w[3:21],
    "every other row": lambda w: w[1::2],
    "row": lambda w: w[-1],
    "no rows": lambda w: w[5:5],
    "columns": lambda w: w[:, 5:40],
    "t": lambda w: w.t(),
    "rows of t": lambda w: w[3:21].T[2:9],
    "heads": lambda w: w.view(4, 10, 64),
    "a head": lambda w: w.view(4, 10, 64).transpose(0, 1)[3],
    "flat": lambda w: w.flatten()[70:300],
    "diagonal": lambda w: w.diagonal(),
    "stack": lambda w: w[None],
    "chunk": lambda w: w.chunk(3)[1],
}
STACK_VIEWS = {
    "matrices": lambda w: w[1:3],
    "every other matrix": lambda w: w[::2],
    "rows of each": lambda w: w[:, 2:7],
    "rows of one": lambda w: w[2, 16:],
    "as one matrix": lambda w: w.flatten(0, 1)[15:50],
    "mT": lambda w: w.mT[1],
}


def pair(format, *shape, device="cpu"):
    weight, values = random_weight(format, *(shape or (40, 64)), device=device)
    return weight, values.float()


def case(format, name, device):
    shape = (40, 64) if name in VIEWS else (4, 20, 64)
    return *pair(format, *shape, device=device), (VIEWS | STACK_VIEWS)[name]


@both_kinds
@pytest.mark.parametrize("name", VIEWS | STACK_VIEWS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_view_stays_quantized_and_sees_later_writes(format, name, mode, device):
    weight, values, take = case(format, name, device)
    with mode():
        view = take(weight)
        assert isinstance(view, tq.QuantTensor) and view.format == weight.format
        assert_same(view.dequantize(), take(values))
        other, values = pair(format, *weight.shape, device=device)
        weight.copy_(other)
        assert_same(view.dequantize(), take(values))


@both_kinds
@pytest.mark.parametrize("name", VIEWS | STACK_VIEWS)
def test_a_write_through_a_view_rounds_its_rows_and_no_other(format, name, device):
    weight, values, take = case(format, name, device)
    wanted, new = values.clone(), torch.randn(take(values).shape, device=device)
    take(wanted).copy_(new)
    take(weight).copy_(new)
    changed = (wanted != values).any(-1, keepdim=True)
    expected = torch.where(changed, tq.quantize(wanted, format).dequantize(), values)
    assert_same(weight.dequantize(), expected)


@pytest.mark.parametrize("format", ["q4_0", "fp6_e3m2", "nvfp4", "iq2_xs"])
def test_rows_are_copied_cut_and_joined_without_rounding(format, device):
    (q, q_values), (k, k_values) = (pair(format, rows, 256, device=device) for rows in (40, 7))
    fused, values = torch.cat([q, k, q[3:9]]), torch.cat([q_values, k_values, q_values[3:9]])
    assert type(fused) is tq.QuantTensor
    for part, expected in zip(fused.split([40, 7, 6]), values.split([40, 7, 6]), strict=True):
        assert_same(part.dequantize(), expected)
    fused[1:8], values[1:8] = k, k_values
    assert_same(fused.dequantize(), values)
    rows, file = fused[5:11], io.BytesIO()
    torch.save(rows, file)
    file.seek(0)
    layer = tq.nn.QuantLinear(rows)
    for each in (rows.clone(), copy.deepcopy(rows), torch.load(file), layer.weight):
        assert type(each) is tq.QuantTensor
        assert_same(each.dequantize(), values[5:11])


def test_a_view_as_a_weight_follows_its_source():
    (weight, _), (other, values), x = pair("fp6"), pair("fp6"), torch.randn(2, 64)
    rows = weight[3:9]
    tq.linear(x, rows)
    weight.copy_(other)
    torch.testing.assert_close(tq.linear(x, rows), x @ values[3:9].T)


PRODUCTS = {
    "TRL's head": lambda x, w: x @ w[3:21].to(torch.float32).t(),
    "batches": lambda x, w: x.view(2, 3, 64).transpose(0, 1) @ w.T,
    "the weight itself": lambda x, w: x[:, :40] @ w,
    "Mamba's": lambda x, w: w @ x.view(2, 3, 64).mT,
    "on the left": lambda x, w: w.T @ x[:, :40].T,
    "a vector": lambda x, w: w @ x[0],
    "addmm": lambda x, w: torch.addmm(x[0, :40], x, w.t(), beta=2, alpha=3),
    "addmm_": lambda x, w: x.clone().addmm_(x[:, :16], w[16:32]),
    "F.linear": lambda x, w: F.linear(x, w[3:21], x[0, :18]),
    "F.linear of t": lambda x, w: F.linear(x[:, :40], w.t()),
    "as the input": lambda x, w: F.linear(w, x),
    "einsum": lambda x, w: torch.einsum("tk,nk->tn", x, w),
    "indices": lambda x, w: x[:3] * w[[3, -1, 3]],
    "index_select": lambda x, w: x[:2] * w.index_select(0, torch.tensor([7, 0], device=x.device)),
}


@both_kinds
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_run_on_the_codes_and_have_gradients(format, name, device):
    """An op that dequantized would warn."""
    x, results = torch.randn(6, 64, device=device, requires_grad=True), []
    weight, values = pair(format, device=device)
    for w in (weight, values):
        y = PRODUCTS[name](x, w)
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    for got, expected in zip(*results, strict=True):
        assert type(got) is torch.Tensor and got.shape == expected.shape
        assert relative_error(got, expected) < 0.02
    with torch.inference_mode():
        assert relative_error(PRODUCTS[name](x, weight), results[1][0]) < 0.02


def test_a_product_fills_a_strided_out_and_follows_autocast():
    (weight, values), x, buffer = pair("fp6"), torch.randn(6, 64), torch.zeros(8, 50)
    torch.mm(x, weight.t(), out=buffer[:6, :40])
    torch.testing.assert_close(buffer, F.pad(x @ values.T, (0, 10, 0, 2)))
    with torch.autocast("cpu"):
        y = x @ weight.t()
    assert y.dtype == torch.bfloat16 and relative_error(y, x @ values.T) < 0.01


def test_a_product_with_a_view_compiles():
    (weight, values), x = pair("fp6"), torch.randn(6, 64)
    product = torch.compile(lambda x, w: x @ w[3:21].t(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(product(x, weight), x @ values[3:21].T)


@pytest.mark.parametrize(
    ("op", "read"),
    [
        ("aten.sum", torch.sum),
        ("aten.add", lambda w: w + 1),
        ("aten.linalg_vector_norm", lambda w: w.norm(dim=1)),
        ("aten.cat", lambda w: torch.cat([w, w], dim=1)),
        ("aten.cat", lambda w: torch.cat([w, torch.ones(1, 64)])),
        ("aten.clone", lambda w: w.t().contiguous()),
        ("aten._to_copy", lambda w: w.double()),
        ("aten.mul_", lambda w: torch.ones(40, 64).mul_(w)),
        ("aten.index_copy", lambda w: w.index_copy(0, torch.tensor([2]), torch.ones(1, 64))),
        ("tolist", lambda w: torch.tensor(w.tolist())),
        ("numpy", lambda w: torch.tensor(w.numpy())),
    ],
)
def test_any_other_read_gets_the_values_and_warns_once(op, read):
    weight, values = pair("q4_0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        results = [read(weight), read(weight)]
    assert [str(warning.message).startswith(op) for warning in caught] == [True]
    assert type(results[0]) is torch.Tensor
    torch.testing.assert_close(results[0], read(values))


def test_a_tensor_of_its_shape_needs_no_values():
    weight, _ = pair("q4_0")
    assert_same(torch.ones_like(weight), torch.ones(40, 64))
    assert_same(weight.new_zeros(3, 64), torch.zeros(3, 64))


@pytest.mark.parametrize(
    "view", [lambda w: w.view(torch.int32), lambda w: w.as_strided([9], [999])]
)
def test_a_view_of_what_is_not_there_is_refused(view):
    with pytest.raises((RuntimeError, ValueError), match=r"no floats|past the end|out of bounds"):
        view(pair("q4_0")[0])


def subtract_from_data(w, delta):
    w.data -= delta


UPDATES = {
    "add_": lambda w, delta: w.add_(delta, alpha=0.5),
    "data -=": subtract_from_data,
    "data =": lambda w, delta: setattr(w, "data", delta),
    "mul_": lambda w, delta: w.mul_(delta[..., :1]),
    "a view": lambda w, delta: w[..., 1, :9].div_(3),
    "index_copy_": lambda w, delta: w.index_copy_(0, torch.tensor([1]), delta[:1]),
}


@both_kinds
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("shape", [(40, 64), (3, 5, 64)])
def test_an_update_is_rounded_and_says_what_survived(format, name, shape):
    (weight, old), delta = pair(format, *shape), 0.1 * torch.randn(shape)
    wanted = old.clone()
    UPDATES[name](wanted, delta)
    with pytest.warns(UserWarning, match="of the update survived") as caught:
        UPDATES[name](weight, delta)
    changed = (wanted != old).any(-1, keepdim=True)
    new = torch.where(changed, tq.quantize(wanted, format).dequantize(), old)
    assert_same(weight.dequantize(), new)
    kept = ((new - old) * (wanted - old)).sum() / (wanted - old).square().sum()
    assert [str(warning.message).split()[0] for warning in caught] == [f"{kept:.0%}"]


def test_a_pending_backward_pass_notices_a_write_through_a_view():
    weight, _ = pair("q4_0")
    y = tq.linear(torch.randn(64, requires_grad=True), weight)
    weight[3] = torch.ones(64)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_update_that_cannot_be_encoded_changes_nothing():
    (weight, values), delta = pair("q4_0", 3, 5, 64), torch.ones(3, 5, 64)
    delta[-1, -1, -1] = torch.nan
    with pytest.raises(RuntimeError, match="must be finite"):
        weight += delta
    assert_same(weight.dequantize(), values)


@pytest.mark.parametrize(("format", "successor"), [("iq2_xs", "q4_k"), ("nvfp4", "q6_k")])
def test_a_format_with_no_encoder_gives_way_to_a_finer_one(format, successor):
    weight, values = pair(format, 4, 256)
    weight, delta = torch.nn.Parameter(weight, False), torch.randn(4, 256)
    weight.copy_(values.bfloat16())  # which is no change
    for refused in (lambda: weight.copy_(delta), lambda: weight.detach().add_(delta)):
        with pytest.raises(ValueError, match=f"{format} has no encoder"):
            refused()
    assert_same(weight.dequantize(), values)
    with pytest.warns(UserWarning, match=f"no encoder, so 1 of its weights became {successor}"):
        weight.data.add_(delta)
    assert_same(weight.dequantize(), tq.quantize(values + delta, successor).dequantize())
