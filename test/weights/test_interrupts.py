"""Ctrl-C, at any line of a change that takes several steps, leaves all of it or none."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from support import quant_linear
from tiny_models import formats, tiny_model

import torchqkern as tq
from torchqkern._recipes import quantize as recipe

PACKAGE = str(Path(tq.__file__).parent)


def interrupted(action, line):
    """Runs `action`, with Ctrl-C at that line of ours. Tells whether it came so far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch._C._EnableTorchFunction():  # a trace can strike where no signal can: at __exit__
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def outcomes(make, change, describe, step=1):
    """A fresh `make()` after `change` is interrupted at each line, and after it ends."""
    for line in itertools.count(0, step):
        subject = make()
        was_interrupted = interrupted(lambda subject=subject: change(subject), line)
        yield describe(subject)
        if not was_interrupted:
            return


def test_quantize_(monkeypatch):
    def describe(model):
        tied = model.lm_head.weight is model.model.embed_tokens.weight
        return tied, *formats(model).items(), *((type(m), *vars(m)) for m in model.modules())

    def make():  # the weights are made beforehand, so that the lines are those of the swap
        model = copy.deepcopy(floating)
        conversion = plan(model, "q8_0", None, None, [])
        encode(model, conversion, None, False)
        monkeypatch.setattr(recipe, "plan", lambda *_: conversion)
        return model

    floating = tiny_model("granitemoe", num_hidden_layers=1)
    plan, encode = recipe.plan, recipe._encode_all
    monkeypatch.setattr(recipe, "_encode_all", lambda *_: None)
    monkeypatch.setattr(recipe, "models_around", lambda module: [])
    found = list(outcomes(make, lambda model: tq.quantize_(model, "q8_0"), describe, step=5))
    assert found[0] == describe(floating) != found[-1]
    assert set(found) == {found[0], found[-1]}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, other: layer.weight.copy_(other["fp6"]),
        lambda layer, other: setattr(layer.weight, "data", other["q8_0"].half()),
        lambda layer, other: layer.half(),
    ],
    ids=["copy_", "data", "to"],
)
def test_a_write_to_a_weight(change):
    def describe(layer):
        return layer.weight.dtype, layer.weight.dequantize().numpy().tobytes()

    other = {format: tq.quantize(torch.randn(40, 64), format) for format in ("fp6", "q8_0")}
    layer = quant_linear("fp6")
    found = list(outcomes(lambda: copy.deepcopy(layer), lambda one: change(one, other), describe))
    assert set(found) == {describe(layer), found[-1]} and len(set(found)) == 2
