"""The ops as a model and its cache call them, on every back end."""

import pytest
import torch
from backends import only
from support import assert_near
from tiny_models import tiny_model

import torchqkern as tq
from torchqkern.hf import QuantCache


@only(lambda backend: backend.kind != "cpu")  # which test/hf covers
@pytest.mark.parametrize("architecture", ["gemma2", "mixtral", "gpt_oss"])
@torch.no_grad()
def test_a_model_decodes_as_its_float_self(architecture, backend):
    model = tiny_model(architecture)
    model.set_attn_implementation("eager")
    tokens = torch.arange(16).view(2, 8)
    expected = model(tokens).logits
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "q8_0")
    cache = QuantCache(model.config, rotate=True)
    parts = [model(part, cache=cache).logits for part in tokens.split(7, 1)]
    assert_near(torch.cat(parts, 1), expected, "int8", slack=6)


@pytest.mark.parametrize("dim", [80, 96, 192, 256])
def test_head_sizes_with_a_quantized_cache(dim, backend):
    values = torch.tensor([1.0, 2.0]).view(1, 2, 1, 1).expand(1, 2, 5, dim)
    cache = tq.KVCache(1, 2, dim, "q8_0", "q4_0", rotate=dim == 96)
    cache.append(torch.randn(1, 2, 5, dim), values)
    output = cache.attend(torch.randn(1, 2, 1, dim))
    torch.testing.assert_close(output, values[:, :, :1], rtol=1e-2, atol=0)
