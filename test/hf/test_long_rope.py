"""A RoPE that changes for the whole sequence past the original context."""

import copy
import weakref

import pytest
import torch
from support import assert_near, assert_same
from tiny_models import tiny_model

from torchqkern.cli._engine import Engine
from torchqkern.hf import QuantCache, optimize_

SWITCH = 16
IDS = torch.arange(3, 83).view(2, 40)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def long_model(architecture="phi3"):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 16.0}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    original = {"original_max_position_embeddings": SWITCH}
    options = {"rope_parameters": rope | original, "eos_token_id": None}
    model = tiny_model(architecture, **options, **original if architecture == "phi3" else {})
    model.set_attn_implementation("torchqkern")
    return model


def generate(model, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(max_new_tokens=12, **options)


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
@pytest.mark.parametrize(
    ("prompt", "padding", "beams"), [(10, 0, 1), (16, 0, 1), (20, 0, 1), (10, 3, 2)]
)
def test_generate_gives_the_uncached_logits_and_keeps_its_cache(
    architecture, prompt, padding, beams
):
    model = long_model(architecture)
    mask = (torch.arange(prompt) >= torch.tensor([[padding], [2 * padding]])).long()
    inputs = {"input_ids": IDS[:, :prompt], "attention_mask": mask, "num_beams": beams}
    expected = generate(model, **inputs, use_cache=False)
    cache = QuantCache(model.config, "f32", "f32")
    result = generate(model, **inputs, cache=cache)
    assert_near(torch.stack(result.logits), torch.stack(expected.logits), slack=10)
    assert result.cache is cache and cache.layers[-1].get_seq_length() == prompt + 11


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_an_optimized_model_is_right_with_the_default_cache_and_from_embeddings(architecture):
    model = long_model(architecture)
    expected = generate(model, input_ids=IDS[:, :10], use_cache=False).sequences
    optimize_(model)
    model = copy.deepcopy(model)
    assert_same(generate(model, input_ids=IDS[:, :10]).sequences, expected)
    embeddings = model.get_input_embeddings()(IDS[:, :10])
    assert_same(generate(model, inputs_embeds=embeddings).sequences, expected[:, 10:])
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_call_that_cannot_fill_the_cache_again_is_refused():
    model = long_model()
    cache = QuantCache(model.config)
    model(IDS[:, :SWITCH], cache=cache)
    with pytest.raises(RuntimeError, match="once that passes 16 tokens"):
        model(IDS[:, SWITCH:], cache=cache)
    assert cache.get_seq_length() == SWITCH
    with pytest.raises(RuntimeError, match="once that passes 16 tokens"):
        generate(model, input_ids=IDS, cache=QuantCache(model.config), prefill_chunk_size=8)


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
@pytest.mark.parametrize("is_right", [False, True])
@pytest.mark.parametrize("do_sample", [False, True])
def test_an_assistants_drafts_stop_at_the_switch(architecture, is_right, do_sample):
    model = long_model(architecture)
    optimize_(model)
    assistant = copy.deepcopy(model) if is_right else long_model(architecture)
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
    result = generate(model, input_ids=IDS[:1, :10], assistant_model=assistant, do_sample=do_sample)
    expected = [model(result.sequences[:, :end]).logits[:, -1] for end in range(10, 22)]
    assert_near(torch.stack(result.logits), torch.stack(expected), slack=10)


@pytest.mark.parametrize("implementation", [None, "dynamic"])
def test_generate_fills_a_cache_again_that_was_cropped_back_over_the_switch(implementation):
    model = long_model()
    optimize_(model)
    cache = generate(model, input_ids=IDS[:, :10], cache_implementation=implementation).cache
    cache.crop(-12)
    result, expected = (generate(model, input_ids=IDS[:, :10], cache=c) for c in (cache, None))
    assert_near(torch.stack(result.logits), torch.stack(expected.logits), slack=10)


def test_a_direct_call_on_such_a_cache_is_refused():
    model = long_model()
    model(IDS, cache=(cache := QuantCache(model.config)))
    cache.crop(-30)
    with pytest.raises(RuntimeError, match="once that passes 16 tokens"):
        model(IDS[:, 10:11], cache=cache)
    cache.reset()
    model(IDS[:, :10], cache=cache)
    model(IDS[:, 10:11], cache=cache)


def dynamic_model():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=SWITCH)
    model.set_attn_implementation("torchqkern")
    return model


@pytest.mark.parametrize("make", [long_model, dynamic_model])
@pytest.mark.parametrize("ubatch", [1, 8, 64])
def test_the_command_lines_batches_give_the_logits_of_one_pass(make, ubatch):
    engine = Engine(make(), None, None, ubatch)
    expected = copy.deepcopy(engine.model)(IDS[:1]).logits[0]
    engine.clear(whole=40)
    logits = [engine.forward(batch, len(batch)) for batch in engine.batches(IDS[0])]
    assert_near(torch.cat(logits), expected, slack=10)


def test_the_command_line_decodes_across_the_switch():
    engine = Engine(long_model(), None, None, 4)
    for end in range(1, 24):
        expected = engine.model(IDS[:1, :end]).logits[0, -1:]
        assert_near(engine.forward(IDS[0, end - 1 : end]), expected, slack=10)
