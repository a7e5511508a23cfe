"""shard_ when it is interrupted, and what peft makes of its experts."""

import copy
import itertools

import peft
import pytest
import ranks  # noqa: F401  # starts the process group
from support import assert_near
from tiny_models import logits, tiny_model

import torchqkern as tq
from torchqkern.distributed import _model, shard_


def quantized(architecture):
    model = tiny_model(architecture, num_key_value_heads=2)
    tq.quantize_(model, "fp6", head="fp6")
    return model


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("layer", [0, 2, 4, 5])
def test_a_model_is_right_wherever_sharding_stops(layer, error, monkeypatch):
    whole, become, count = quantized("llama"), _model.become, itertools.count()
    model, done = copy.deepcopy(whole), copy.deepcopy(whole)
    shard_(done)

    def failing(*modules):
        become(*modules)
        if next(count) == layer:
            raise error

    monkeypatch.setattr(_model, "become", failing)
    with pytest.raises(error):
        shard_(model)
    assert_near(logits(model), logits(whole))
    if error is MemoryError:
        shard_(model)
    assert list(model.state_dict()) == list(done.state_dict())


def test_an_adapter_on_sharded_experts_is_refused():
    model = quantized("mixtral")
    shard_(model)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(NotImplementedError, match="quantized experts take no adapter"):
        peft.get_peft_model(model, config)
