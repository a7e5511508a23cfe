"""Granite 3.1 1B-A400M on two ranks, against itself in one process. With -s, prints the figures."""

import torch
from ranks import bytes_of, from_each_rank
from support import assert_same
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchqkern.cli._check import relative_error
from torchqkern.distributed import shard_
from torchqkern.hf import TorchqkernConfig

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "The sky is blue because air scatters short wavelengths more than it scatters long ones."


@torch.no_grad()
def logits(model, ids, activations):
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = activations
    return model(ids).logits


def test_it_gives_the_logits_of_one_process_with_half_of_the_experts():
    model = AutoModelForCausalLM.from_pretrained(
        NAME, quantization_config=TorchqkernConfig("q4_k")
    ).to(torch.float32)
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    exact, rounded = (logits(model, ids, mode) for mode in ("float", "int8"))
    before = {part: bytes_of(model, part) for part in ("experts", "self_attn", "")}

    shard_(model)
    shares = {part: bytes_of(model, part) / nbytes for part, nbytes in before.items()}
    ours = logits(model, ids, "int8")
    errors = relative_error(logits(model, ids, "float"), exact), relative_error(ours, rounded)
    int8_error = relative_error(rounded, exact)
    print(f"\nbytes: {shares}; logits, float and int8: {errors}; int8 itself: {int8_error}")
    assert shares["experts"] == shares["self_attn"] == 0.5
    assert errors[0] < 1e-5
    # A last bit can move an int8 code, so with those the bound is their own rounding.
    assert errors[1] < 2 * int8_error
    assert_same(*from_each_rank(ours))
