"""Models with recurrent layers or latent attention, sharded as they load."""

import pytest
import torch
import torch.distributed as dist
from hybrid_files import HYBRIDS, assert_generate_alike, hybrid_model, write_hybrid
from latent_files import latent_model, write_latent
from ranks import from_each_rank

from torchqkern.distributed import ColumnParallelLinear
from torchqkern.hf import load_gguf


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "lfm2", "deepseek_v3"])
def test_they_generate_as_the_whole_model_does(model_type, tmp_path):
    torch.manual_seed(0)
    make, write = (
        (hybrid_model, write_hybrid) if model_type in HYBRIDS else (latent_model, write_latent)
    )
    stock = make(model_type)
    model = load_gguf(write(tmp_path / "m.gguf", stock), torch.float32, shard_over=dist.group.WORLD)
    assert any(isinstance(module, ColumnParallelLinear) for module in model.modules())
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = "float"
    assert torch.equal(*from_each_rank(assert_generate_alike(model, stock).sequences))
