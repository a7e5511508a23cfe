"""Prints the attributes of torch's and transformers' classes that using torchqkern changes.

test_layout.py runs it, with a folder to write in.
"""

import gc
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

IDS = torch.tensor([[2, 3, 4]])
FAMILIES = ("llama", "mixtral")
# Python adds the first two when they are asked for, and torch counts its hooks in the third.
NO_PATCHES = {"__slotnames__", "__annotations__", "next_id"}


def attributes():
    classes = [each for each in gc.get_objects() if issubclass(type(each), type)]
    libraries = ("torch", "transformers")
    return {c: dict(vars(c)) for c in classes if str(c.__module__).split(".")[0] in libraries}


def changed(before):
    return sorted(
        f"{cls.__name__}.{name}"
        for cls, old in before.items()
        for name in {*old, *vars(cls)} - NO_PATCHES
        if old.get(name, before) is not vars(cls).get(name, before)
    )


def use(model, folder):
    model.generate(IDS, max_new_tokens=2)
    model.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(folder)(IDS)


def use_stock(folder):
    """transformers fills in attributes of its own classes as they are first used."""
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    for family in FAMILIES:
        use(
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **heads)), folder
        )
    assert transformers.PreTrainedTokenizerFast


def use_torchqkern(folder):
    from gguf_files import small_model, write_model

    import torchqkern as tq
    from torchqkern import hf

    for family in FAMILIES:
        model = small_model(family)
        path = write_model(folder / "model.gguf", model)
        model.save_pretrained(folder / "float")
        AutoModelForCausalLM.from_pretrained(
            folder / "float", quantization_config=hf.TorchqkernConfig("q8_0")
        )
        tq.quantize_(model, "q8_0")
        use(model, folder / family)
        model = hf.load_gguf(path)
        hf.optimize_(model)
        model.generate(IDS, max_new_tokens=2, cache=hf.QuantCache(model.config))
        use(model, folder / family)
    hf.load_gguf_tokenizer(path).apply_chat_template([{"role": "user", "content": "a"}])


if __name__ == "__main__":
    use_stock(Path(sys.argv[1], "stock"))
    assert "torchqkern" not in sys.modules
    before = attributes()
    use_torchqkern(Path(sys.argv[1]))
    print("after torchqkern:", changed(before))
    transformers.models.llama.modeling_llama.LlamaMLP.forward = None
    torch.nn.Module.extra = None
    del transformers.PreTrainedModel.dequantize
    print("after three patches:", changed(before))
