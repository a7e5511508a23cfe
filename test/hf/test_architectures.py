"""The families' descriptions, against transformers' own modules."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from gguf_files import FAMILIES, MODELS, small_model, tensors_of
from hybrid_files import HYBRIDS
from latent_files import LATENTS

from torchqkern._architectures import ARCHITECTURES, architecture_of
from torchqkern._architectures.layer import Mlp, activation_of
from torchqkern._architectures.names import Names

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def normed(holder, norm, x):
    if norm is None:
        return x
    module = getattr(holder, norm.module)
    return F.rms_norm(x, x.shape[-1:], module.weight + norm.offset, getattr(module, norm.eps))


def projected(module, names, x):
    return torch.cat([getattr(module, name)(x) for name in names], -1)


def attended(layer, part, x, cos, sin):
    module = getattr(layer, part.module)
    heads = projected(module, part.projections, x).unflatten(
        -1, (-1, getattr(module, part.head_dim))
    )
    q, k, v = heads.transpose(1, 2).split([4, 2, 2], 1)
    q, k = normed(module, part.query_norm, q), normed(module, part.key_norm, k)
    assert part.rope.pairs == "halves" and getattr(module, part.dropout) == 0
    q, k = (y * cos + torch.cat([-y.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1) * sin for y in (q, k))
    logits = q @ k.repeat_interleave(2, 1).mT * getattr(module, part.scale)
    if part.softcap:
        logits = (logits / getattr(module, part.softcap)).tanh() * getattr(module, part.softcap)
    y = logits.softmax(-1) @ v.repeat_interleave(2, 1)
    return getattr(module, part.output)(y.transpose(1, 2).flatten(2))


def fed(holder, part, x):
    module = getattr(holder, part.module)
    if isinstance(part, Mlp):
        gate, up = projected(module, part.projections, x).chunk(2, -1)
        activation = ACTIVATIONS[activation_of(getattr(module, part.activation))]
        return getattr(module, part.down)(activation(gate) * up)
    router = getattr(module, part.router.module)
    weights, ids = (x[0] @ router.weight.T).softmax(-1).topk(getattr(router, part.router.top_k))
    if part.router.normalize is True or getattr(router, part.router.normalize):
        weights = weights / weights.sum(-1, keepdim=True)
    y = getattr(module, part.experts)(x[0], ids, weights)
    if part.shared:
        y = y + getattr(module, part.shared_gate)(x).sigmoid() * fed(module, part.shared, x)
    return y


def test_every_architecture_has_a_small_model():
    # A Qwen3-Next file loads as a qwen3_5_moe_text model.
    assert set(ARCHITECTURES) == {*MODELS, *FAMILIES, *HYBRIDS, *LATENTS} - {"qwen3_next"}


@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_a_layer_computes_what_its_description_says(model_type):
    options = {"mlp_only_layers": [1]} if model_type.endswith("_moe") else {}
    architecture = ARCHITECTURES[model_type]
    for index, module in enumerate(small_model(model_type, **options).model.layers[:2]):
        assert architecture_of(module) is architecture
        assert architecture.class_of(module) == architecture.layer_class
        assert set(architecture.sharded) <= set(vars(sys.modules[type(module).__module__]))
        layer = architecture.layer(module)
        attention = getattr(module, layer.attention.module)
        assert getattr(attention, layer.attention.index) == index
        x, angles = torch.randn(1, 5, 64), torch.randn(1, 5, attention.head_dim)
        angles = angles.cos(), angles.sin()
        scale = getattr(module, layer.residual_scale) if layer.residual_scale else 1
        y = attended(module, layer.attention, normed(module, layer.before_attention, x), *angles)
        y = x + scale * normed(module, layer.after_attention, y)
        z = fed(module, layer.feed_forward, normed(module, layer.before_feed_forward, y))
        z = y + scale * normed(module, layer.after_feed_forward, z)
        torch.testing.assert_close(z, module(x, position_embeddings=angles), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", MODELS)
def test_tensors_go_to_the_converters_form_and_back(model_type):
    model = small_model(model_type, attention_bias=True)
    expected = {name: data for name, (data, _) in tensors_of(model, "f32").items()}
    names = Names(ARCHITECTURES[model_type])
    for parameter, value in model.named_parameters():
        parts = names.of(parameter)
        shares = value.detach().chunk(len(parts), -2) if len(parts) > 1 else [value.detach()]
        for name, share in zip(parts, shares, strict=True):
            transform = ARCHITECTURES[model_type].transform(name.tensor, model.config)
            stored = transform.to_gguf(share)
            assert torch.equal(stored.squeeze(0), expected.pop(str(name)))
            torch.testing.assert_close(transform.from_gguf(stored), share, atol=2e-7, rtol=0)
    assert not expected


def test_they_need_neither_transformers_nor_gguf():
    code = "import sys, torchqkern._architectures\n"
    code += "assert not {'gguf', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
