"""add_norm, rope, rope_write and route: the CUDA kernels, and the composite forms on the CPU."""

import math

import pytest
import torch
from attention_op_support import random_rows
from backends import only, with_bad_indices
from support import assert_near, assert_same, every_dtype, every_kv_format
from torch.utils._pytree import tree_map_only

from torchqkern import reference
from torchqkern._backends import cpu
from torchqkern._formats import KV, KV_DTYPES
from torchqkern._kv.attention import Logits
from torchqkern._kv.encoding import encodings
from torchqkern._kv.pool import Places, Pool
from torchqkern.cli._check import relative_error

ops = torch.ops.torchqkern
both_forms = only(lambda backend: backend.kind == "cuda" or backend.name == cpu.cpu_isas()[0])


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def assert_all_near(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == wanted.dtype and actual.is_contiguous()
        (assert_near if actual.is_floating_point() else assert_same)(actual, wanted)


def add_norm_arguments(dtype, *shape, given=(True, True, True)):
    tensors = 3 * randn(dtype, *shape), randn(dtype, shape[-1]), randn(dtype, shape[-1])
    update, update_weight, weight = (t if g else None for t, g in zip(tensors, given, strict=True))
    return [randn(dtype, *shape), update, update_weight, 0.5, weight, 0.25, 1.0, 0.7]


def rope_arguments(dtype, tokens, dim, rotated, heads=6, kv_heads=2, norms=True):
    qkv = randn(dtype, tokens, (heads + 2 * kv_heads) * dim)
    weights = [randn(dtype, dim) if norms else None for _ in range(2)]
    return [qkv, *randn(dtype, 2, tokens, rotated), heads, kv_heads, *weights, 0.25, 1.0]


def write_arguments(rope, formats, is_turned=True):
    """Pools of three blocks of five positions that hold noise. The second token is skipped."""
    (tokens, width), kv_heads = rope[0].shape, rope[4]
    dim = width // (rope[3] + 2 * kv_heads)
    dims = [dim if format in KV_DTYPES else dim + -dim % 32 for format in formats]
    pools = [random_rows(f, 3, kv_heads, 5, d) for f, d in zip(formats, dims, strict=True)]
    slots = torch.randperm(15)[:tokens]
    slots[1:2] = -1
    shape = tokens, kv_heads, dim
    balance = torch.cat([torch.randn(shape), 2.0 ** torch.randint(3, shape)], -1)
    rotations = [d & -d if is_turned else 0 for d in dims]
    return [*pools, slots, *formats, balance if is_turned else None, *rotations, is_turned]


def route_arguments(dtype, tokens, size, experts, top_k, normalize=True, gate_dtype=None):
    gates = (randn(gate_dtype or dtype, rows, size) / size**0.5 for rows in (experts, 1))
    x, weight = randn(dtype, tokens, size), randn(dtype, size)
    return [x, weight, 0.25, 1.0, next(gates), top_k, normalize, next(gates)]


SOUND = {
    "add_norm": lambda dtype, tokens: add_norm_arguments(dtype, tokens, 64),
    "rope": lambda dtype, tokens: rope_arguments(dtype, tokens, 32, 16),
    "rope_write": lambda dtype, tokens: [
        *(rope := rope_arguments(dtype, tokens, 32, 16)),
        *write_arguments(rope, ("f32", "f16")),
    ],
    "route": lambda dtype, tokens: route_arguments(dtype, tokens, 64, 9, 3),
}
every_op = pytest.mark.parametrize("name", SOUND)


@both_forms
@every_dtype
@pytest.mark.parametrize("shape", [(3, 1), (2, 2, 77), (520,), (1, 8200), (1, 4101)], ids=str)
def test_add_norm(shape, dtype, backend):
    for given in [(1, 1, 1), (1, 0, 1), (1, 1, 0), (1, 0, 0), (0, 0, 1), (0, 0, 0)]:
        arguments = add_norm_arguments(dtype, *shape, given=given)
        assert_all_near(ops.add_norm(*arguments), reference.add_norm(*arguments))


@both_forms
@every_dtype
@pytest.mark.parametrize(
    ("dim", "rotated"), [(128, 128), (64, 0), (80, 20), (7, 6), (96, 24), (256, 256), (576, 64)]
)
def test_rope(dim, rotated, dtype, backend):
    for norms in (True, False):
        arguments = rope_arguments(dtype, 3, dim, rotated, heads=3, kv_heads=1, norms=norms)
        assert_all_near(ops.rope(*arguments), reference.rope(*arguments))


def assert_writes(rope, rest):
    """Its rows are as good as those of kv_write_slots, and no other byte of a pool changes."""
    pools, slots, formats, balance = rest[:2], rest[2], rest[3:5], rest[5]
    dims = [reference.kv_read(p, f).shape[-1] for p, f in zip(pools, formats, strict=True)]
    q, *rows, offsets = reference.rows_to_store(*ops.rope(*rope), balance, *dims, *rest[6:8])
    wanted = [pool.clone() for pool in pools]
    results = ops.rope_write(*rope, *rest)
    assert_all_near(results, [q.to(rope[0].dtype), offsets.float() if rest[8] else torch.empty(0)])
    written, kept = torch.isin(torch.arange(15), slots).view(3, 5), slots[slots >= 0]
    for pool, other, own, format in zip(pools, wanted, rows, formats, strict=True):
        ops.kv_write_slots(other, own.float(), slots, format)
        assert_same(pool.transpose(1, 2)[~written], other.transpose(1, 2)[~written])
        ours, theirs = (
            relative_error(reference.kv_read(p, format)[kept // 5, :, kept % 5], own[slots >= 0])
            for p in (pool, other)
        )
        assert ours <= 1.01 * theirs + 1e-6  # a last bit can tip the choice between two scales


@both_forms
@every_kv_format
def test_rope_write_in_every_format(format, backend):
    formats = format, KV[KV.index(format) - 1]
    for dim, rotated, is_turned in [(128, 128, True), (80, 40, True), (34, 10, False)]:
        rope = rope_arguments(torch.float16, 4, dim, rotated)
        assert_writes(rope, write_arguments(rope, formats, is_turned))


@both_forms
@every_dtype
@pytest.mark.parametrize("dim", [1, 6, 20, 64, 250, 256, 512, 576])
def test_rope_write_with_every_width_of_a_head(dim, dtype, backend):
    for formats in [("q8_0", "f32"), ("f32", "q4_0")]:
        rope = rope_arguments(dtype, 3, dim, dim // 8 * 8, heads=2, kv_heads=1)
        assert_writes(rope, write_arguments(rope, formats))


@both_forms
def test_offsets_without_a_balance_are_zeros(backend):
    arguments = SOUND["rope_write"](torch.float32, 2)
    arguments[14] = None
    assert_same(ops.rope_write(*arguments)[1], torch.zeros(2, 6))


@only(lambda backend: backend.name != "metal_fallback" and not backend.name.startswith("qemu"))
def test_rope_write_and_attention_do_what_a_pool_does(backend):
    rope = rope_arguments(torch.float32, 5, 56, 56)
    balance = torch.cat([torch.randn(1, 2, 56), torch.full((1, 2, 56), 2.0)], -1).expand(5, 2, -1)
    keys, values = both = encodings(56, None, "q4_1", "q4_1", True)
    own, other = (Pool(both, 1, 2, 5, torch.device("cpu")) for _ in range(2))
    places = Places(torch.zeros(1, 1, dtype=torch.int64), torch.tensor([0, 5]), torch.tensor([5]))
    slots, logits = torch.arange(5), Logits(torch.randn(6), 0.1, 3.0)
    q, k, v = ops.rope(*rope)
    other.write(slots, k, v, balance)
    pools, formats = (own.key_rows, own.value_rows), (keys.format, values.format)
    rotations = keys.rotation, values.rotation
    query, offsets = ops.rope_write(*rope, *pools, slots, *formats, balance, *rotations, True)
    rest = *places[:3], *logits, 0, None, offsets, values.rotation
    y, _ = ops.paged_attention(query, *pools, *formats, *rest)
    assert relative_error(y[..., :56], other.attend(places, q, balance, logits, 0)) < 1e-3


@both_forms
@with_bad_indices
@pytest.mark.parametrize("slot", [-2, 15, 2**40])
def test_a_slot_outside_the_pool_is_refused(slot, backend):
    arguments = SOUND["rope_write"](torch.float32, 3)
    arguments[11][2] = slot
    with backend.refusing("slots must be", "slots must be"):
        ops.rope_write(*arguments)


@both_forms
def test_a_key_that_its_pool_cannot_hold_is_nan(backend):
    rope = rope_arguments(torch.float32, 1, 32, 0, heads=1, kv_heads=1, norms=False)
    rope[0][0, 32] = 1e30
    for format in ("f16", "q8_0"):
        rest = write_arguments(rope, (format, "f32"), is_turned=False)
        ops.rope_write(*rope, *rest)
        assert reference.kv_read(rest[0], format)[rest[2] // 5, 0, rest[2] % 5, 0].isnan()


def assert_routes(arguments):
    normed, ids, *weights = ops.route(*arguments)
    assert_all_near([normed], reference.route(*arguments)[:1])
    # The choice is held to the op's own norm, whose last bits may differ from the reference's.
    router, top_k, normalize, gate = arguments[4:]
    best = (normed.double() @ router.double().T).softmax(1).topk(top_k)
    assert_same(ids, best.indices.int())
    shares = best.values / best.values.sum(1, keepdim=True) if normalize else best.values
    shared = torch.empty(0) if gate is None else (normed.double() @ gate.double()[0]).sigmoid()
    assert_all_near(weights, [shares.float(), shared.float()])


@both_forms
@every_dtype
@pytest.mark.parametrize(
    ("tokens", "size", "experts", "top_k"),
    [(1, 264, 8, 2), (3, 77, 1, 1), (2, 64, 513, 10), (1, 4104, 6, 6), (33, 40, 70, 40)],
)
def test_route(tokens, size, experts, top_k, dtype, backend):
    assert_routes(route_arguments(dtype, tokens, size, experts, top_k))
    other = torch.bfloat16 if dtype == torch.float32 else torch.float32
    assert_routes([*route_arguments(dtype, tokens, size, experts, top_k, False, other)[:-1], None])


few_and_many = pytest.mark.parametrize("tokens", [3, 35])


@both_forms
@few_and_many
def test_ties_go_to_the_lowest_id(tokens, backend):
    arguments = route_arguments(torch.float32, tokens, 8, 70, 4)
    arguments[:2] = torch.ones(tokens, 8), torch.ones(8)
    arguments[4] = -torch.ones(70, 8)
    arguments[4][[69, 5, 37]] = 0
    assert ops.route(*arguments)[1].tolist() == [[5, 37, 69, 0]] * tokens


@both_forms
@few_and_many
def test_an_expert_of_nan_spoils_the_weights_and_not_the_ids(tokens, backend):
    for sign in (1, -1):
        arguments = route_arguments(torch.float32, tokens, 8, 5, 2)
        arguments[4][0, 0] = math.copysign(math.nan, sign)
        _, ids, weights, _ = ops.route(*arguments)
        assert weights.isnan().all()
        assert all(len(set(row) & set(range(5))) == 2 for row in ids.tolist())


@both_forms
@pytest.mark.parametrize(("name", "tokens"), [(name, 3) for name in SOUND] + [("route", 35)])
def test_a_nan_stays_in_its_token(name, tokens, backend):
    def run(arguments):
        """Each result, and each pool, with a token's part first."""
        results = getattr(ops, name)(*arguments)
        pools = [pool.transpose(1, 2).flatten(0, 1)[:tokens] for pool in arguments[9:11]]
        return [t.clone() for t in (*results, *pools)]

    arguments = SOUND[name](torch.float16, tokens)
    if name == "rope_write":
        arguments[11] = torch.arange(tokens)
    clean, others = run(arguments), torch.arange(tokens) != 1
    arguments[0][1] = math.nan
    for result, before in zip(run(arguments), clean, strict=True):
        assert_same(result[others], before[others])
        assert result[1].isnan().all() if result.is_floating_point() else (result[1] < 9).all()


@both_forms
@every_op
def test_any_strides_and_alignment_give_the_same(name, backend):
    arguments = SOUND[name](torch.float16, 3)
    before = tree_map_only(torch.Tensor, torch.clone, arguments)
    expected = getattr(ops, name)(*arguments)
    for arrange in (misaligned, strided, lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1]):
        changed = tree_map_only(torch.Tensor, arrange, before)
        if arrange is strided:
            changed[9:11] = arguments[9:11]  # a pool's rows must be dense
        results = getattr(ops, name)(*changed)
        assert all(result.is_contiguous() for result in results)
        assert_all_near(results, expected)
        torch.testing.assert_close(changed[9:11], arguments[9:11])


@both_forms
def test_all_tokens_may_share_their_angles(backend):
    arguments = rope_arguments(torch.float32, 3, 32, 32)
    arguments[1:3] = (angles[:1].expand(3, -1) for angles in arguments[1:3])
    assert_all_near(ops.rope(*arguments), reference.rope(*arguments))


@both_forms
@every_op
def test_no_tokens(name, backend):
    arguments = SOUND[name](torch.float32, 0)
    fake = getattr(ops, name)(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments))
    assert [t.shape for t in getattr(ops, name)(*arguments)] == [t.shape for t in fake]


@both_forms
@few_and_many
def test_autocast_changes_nothing(tokens, backend):
    arguments = SOUND["route"](torch.float32, tokens)
    expected = ops.route(*arguments)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(ops.route(*arguments), expected)


@every_op
def test_opcheck(name, device):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), SOUND[name](torch.float32, 3))
    arguments[0].requires_grad_(name != "rope_write")
    torch.library.opcheck(getattr(ops, name).default, tuple(arguments))


@pytest.mark.parametrize("name", ["add_norm", "rope", "route"])
def test_gradients_are_the_references(name, device):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), SOUND[name](torch.float32, 3))
    leaves = [t.requires_grad_() for t in arguments if isinstance(t, torch.Tensor)]

    def gradients(function):
        results = [t for t in function(*arguments) if t.is_floating_point()]
        return torch.autograd.grad(sum(t.sin().sum() for t in results), leaves)

    expected = gradients(getattr(reference, name))
    torch.testing.assert_close(gradients(getattr(ops, name)), expected, rtol=1e-4, atol=1e-4)


def test_the_reference_is_transformers_layer():
    from transformers.models.gemma3 import modeling_gemma3 as gemma

    def norm(x, weight, eps):
        module = gemma.Gemma3RMSNorm(len(weight), eps)
        module.weight.data = weight
        return module(x).detach()

    x, update, update_weight, _, weight, *_ = arguments = add_norm_arguments(torch.float32, 3, 40)
    total = x + 0.7 * norm(update, update_weight, 0.5)
    assert_all_near(reference.add_norm(*arguments), [total, norm(total, weight, 0.25)])

    qkv, cos, sin, _, _, *weights, eps, _ = arguments = rope_arguments(torch.float32, 3, 16, 16)
    q, k, v = qkv.view(3, 10, 16).split([6, 2, 2], 1)
    q, k = gemma.apply_rotary_pos_emb(norm(q, weights[0], eps), norm(k, weights[1], eps), cos, sin)
    assert_all_near(reference.rope(*arguments), [q, k, v])
