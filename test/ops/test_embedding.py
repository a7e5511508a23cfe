"""QuantEmbedding."""

import pytest
import torch
from support import assert_same, both_kinds, reloaded
from torch import nn

import torchqkern as tq


@both_kinds
def test_rows_are_those_of_the_dequantized_weight(format, backend):
    source = nn.Embedding(33, 544, padding_idx=2, dtype=torch.bfloat16).eval()
    layer = tq.nn.QuantEmbedding.from_embedding(source, format)
    ids = torch.tensor([[32, 0, 2], [17, 17, 16]])
    expected = tq.quantize(source.weight, format).dequantize()[ids]
    assert repr(layer) == f"QuantEmbedding(33, 544, padding_idx=2, format={format})"
    assert not layer.training
    assert_same(layer(ids), expected)
    assert_same(reloaded(layer, weights_only=False)(ids), expected)
    assert layer.float()(ids).dtype == torch.float32


def test_what_it_could_not_compute_is_refused():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    convert = tq.nn.QuantEmbedding.from_embedding
    with pytest.raises(TypeError, match="own forward would be lost"):
        convert(Scaled(4, 32), "q8_0")
    with pytest.raises(ValueError, match="max_norm must be None"):
        convert(nn.Embedding(4, 32, max_norm=1.0), "q8_0")
    with pytest.raises(TypeError, match="must be a QuantTensor"):
        tq.nn.QuantEmbedding(torch.zeros(4, 32))
