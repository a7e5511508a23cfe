"""save_gguf and save_gguf_adapter. They import the `gguf` package when they are called."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from torchqkern.hf.gguf.load import Location


def _target(path: Location) -> Path:
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("writing a GGUF file needs the gguf package: pip install gguf")
    from torchqkern._gguf.writing import check_target

    return check_target(path)


@torch.no_grad()
def save_gguf(model: PreTrainedModel, path: Location, *, tokenizer: Any = None) -> None:
    """Writes a file that llama.cpp runs, with each weight in the format that the model has it in.

    A model from `load_gguf` needs no `tokenizer`, and its unchanged tensors keep their bytes. If
    anything fails, what was at `path` stays.
    """
    if hasattr(model, "get_base_model"):
        raise TypeError(
            "model is a peft model; call merge_and_unload() first, or save the adapter alone with "
            "save_gguf_adapter"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"tokenizer must be a fast one of transformers, got {type(tokenizer).__name__}"
        )
    target = _target(path)
    from torchqkern.hf.gguf.export import export

    export(model, target, tokenizer)


@torch.no_grad()
def save_gguf_adapter(peft_model: nn.Module, path: Location) -> None:
    """Writes the model's active LoRA adapters, as one file for llama.cpp's `--lora`."""
    if not isinstance(peft_model, nn.Module):
        raise TypeError(f"peft_model must be a peft model, got {type(peft_model).__name__}")
    target = _target(path)
    from torchqkern.hf.gguf.adapter import export_adapter

    export_adapter(peft_model, target)
